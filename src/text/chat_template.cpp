#include "text/chat_template.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "text/deepseek_v32_template.hpp"
#include "text/jinja/evaluator.hpp"
#include "text/jinja/parser.hpp"
#include "text/template_rules.hpp"
#include "util/files.hpp"
#include "util/strings.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

using jinja::Dict;
using jinja::List;

constexpr std::string_view kRawRemedy = "send the prompt as plain text (--raw, or Request::prompt)";
/// Follows a message that is to be continued. Its space shows whether the template trims.
constexpr std::string_view kContinueHere = "\xEF\xB7\x91 ";
constexpr size_t kMaxTemplateBytes = size_t{1} << 20;

jinja::Block parse_source(std::string_view source) {
  if (source.size() > kMaxTemplateBytes) refuse("it is over {} MiB", kMaxTemplateBytes >> 20);
  utf8::require_valid(source, "it");
  return jinja::parse(source);
}

void cut_to_continue(std::string& text) {
  const size_t at = text.rfind(trimmed(kContinueHere));
  if (at == std::string::npos) refuse("it leaves out the last one, which is to be continued");
  const bool trims = !std::string_view(text).substr(at).starts_with(kContinueHere);
  text.resize(at);
  if (trims) text.resize(utf8::trim_back(text, utf8::is_space).size());
}

bool has_null_field(const Json& message) {
  return std::any_of(message.dict().begin(), message.dict().end(),
                     [](const Dict::Entry& field) { return field.second.is_none(); });
}

/// Reasoning goes by three names, and transformers offers it under the two that templates read.
Json message_for_template(const Json& message, bool keep_nulls) {
  Json reasoning;
  for (const char* name : {"reasoning_content", "thinking", "reasoning"}) {
    if (!reasoning.is_given()) reasoning = message[name];
  }
  Dict fields;
  if (reasoning.is_given()) fields.set("thinking", reasoning);
  for (const auto& [key, value] : message.dict()) {
    if (keep_nulls || !value.is_none()) fields.set(key, value);
  }
  if (reasoning.is_given()) fields.set("reasoning_content", reasoning);
  return Json(std::move(fields));
}

}  // namespace

ChatTemplate::ChatTemplate(const std::filesystem::path& folder, const TokenizerConfig& config,
                           const std::string& own)
    : folder_(folder) {
  for (const auto& [name, token] : config.named_tokens) {
    special_tokens_.set(name, Json(token.content));
  }
  if (!own.empty()) {
    add_own(own);
    return;
  }
  add_file("default", folder / "chat_template.jinja");
  add_file("default", folder / "additional_chat_templates" / "default.jinja");
  add_file("tool_use", folder / "additional_chat_templates" / "tool_use.jinja");
  if (exists()) return;

  const Json setting = config.settings["chat_template"];
  if (setting.is_list()) {
    for (const Json& entry : setting.list()) {
      add_setting(entry["name"].is_string() ? entry["name"].string() : "", entry["template"]);
    }
  } else if (setting.is_dict()) {
    for (const auto& [name, source] : setting.dict()) add_setting(name.string(), source);
  } else if (setting.is_given()) {
    add_setting("default", setting);
  } else if (config.model_type == "deepseek_v32") {
    add_setting("default", Json(std::string(kDeepSeekV32Template)));
  }
}

void ChatTemplate::add_own(const std::string& own) {
  const bool is_source = own.find('{') != std::string::npos && !is_present(own);
  Template& added = templates_["default"] = {.place = is_source ? "--chat-template" : own};
  added.source = is_source ? own : read_model_file(own, kMaxTemplateBytes);
  if (trimmed(added.source).empty()) refuse("{} is empty; write the chat template in it", own);
  try {
    added.program = parse_source(added.source);
  } catch (const Error& error) {
    refuse("cannot use the chat template in {}: {}; correct it", added.place, error.what());
  }
}

void ChatTemplate::add_file(const std::string& name, const std::filesystem::path& path) {
  if (!is_present(path)) return;
  Template& added = templates_[name] = {.place = path.string()};
  try {
    added.source = read_model_file(path, kMaxTemplateBytes);
    added.program = parse_source(added.source);
  } catch (const Error& error) {
    added.problem = error.what();
  }
}

void ChatTemplate::add_setting(const std::string& name, const Json& source) {
  Template& added = templates_[name] = {.place = (folder_ / "tokenizer_config.json").string()};
  try {
    added.source = source.string();
    added.program = parse_source(added.source);
  } catch (const Error& error) {
    added.problem = error.what();
  }
}

std::string ChatTemplate::source() const {
  for (const char* name : {"tool_use", "default"}) {
    if (const auto found = templates_.find(name); found != templates_.end()) {
      return found->second.source;
    }
  }
  return {};
}

const ChatTemplate::Template& ChatTemplate::choose(bool has_tools) const {
  const auto found =
      templates_.find(has_tools && templates_.contains("tool_use") ? "tool_use" : "default");
  if (found == templates_.end()) {
    refuse("{} has no {}chat template; {}", folder_.string(), exists() ? "default " : "",
           kRawRemedy);
  }
  const Template& chosen = found->second;
  if (!chosen.problem.empty()) {
    refuse("cannot use the chat template in {}: {}; correct it, or {}", chosen.place,
           chosen.problem, kRawRemedy);
  }
  return chosen;
}

Dict ChatTemplate::variables(const Conversation& conversation, bool keep_nulls) const {
  Dict result = special_tokens_;
  result.set("add_generation_prompt", Json(!conversation.continues));
  result.set("documents", Json::none());
  for (const auto& [name, value] : conversation.variables.dict()) result.set(name, value);
  List messages;
  for (const Json& message : conversation.messages.list()) {
    messages.push_back(message_for_template(message, keep_nulls));
  }
  if (conversation.continues) {
    const Json content = messages.back()["content"];
    Dict last = messages.back().dict();
    last.set("content",
             Json((content.is_string() ? content.string() : "") + std::string(kContinueHere)));
    messages.back() = Json(std::move(last));
  }
  result.set("messages", Json(std::move(messages)));
  result.set("tools", conversation.tools);
  return result;
}

std::string ChatTemplate::render(const Conversation& given) const {
  const Template& chosen = choose(!given.tools.is_none());
  const Conversation conversation = within_rules_of(chosen.source, given);
  // transformers now drops a message's null fields, and once kept them. Templates written then,
  // DeepSeek's among them, look for `content is none` and fail without it.
  const List& messages = conversation.messages.list();
  const bool has_nulls = std::any_of(messages.begin(), messages.end(), has_null_field);
  for (bool keep_nulls = false;; keep_nulls = true) {
    try {
      std::string text = jinja::render(chosen.program, variables(conversation, keep_nulls));
      if (conversation.continues) cut_to_continue(text);
      return text;
    } catch (const Error& error) {
      if (has_nulls && !keep_nulls) continue;
      refuse("the chat template in {} fails on these messages: {}; change them, or {}",
             chosen.place, error.what(), kRawRemedy);
    }
  }
}

}  // namespace tandem
