#include <fmt/ranges.h>

#include "server/protocol/messages.hpp"

namespace tandem::server {
namespace {

/// Claude Code changes this block with every request, which would defeat the prefix cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header";

/// A string counts as one block of text.
void for_each_block(const Fields& owner, const char* name,
                    const std::function<void(const std::string& type, const Fields&)>& visit) {
  const Json* given = owner.find(name);
  if (given != nullptr && given->is_string()) return visit("text", Fields(Json{{"text", *given}}));
  owner.for_each(name, [&](const Fields& block) { visit(block.required_text("type"), block); });
}

[[noreturn]] void refuse_block(const std::string& type, const Fields& block) {
  refuse_field(block.path_of("type"), "is {}, which is not supported here; send text", shown(type));
}

std::string joined_blocks(const std::vector<std::string>& texts) {
  return fmt::format("{}", fmt::join(texts, "\n"));
}

std::vector<std::string> block_texts(const Fields& owner, const char* name) {
  std::vector<std::string> texts;
  for_each_block(owner, name, [&](const std::string& type, const Fields& block) {
    if (type != "text") refuse_block(type, block);
    texts.push_back(block.required_text("text"));
  });
  return texts;
}

/// Each tool result is a message of its own, before the text.
void add_user_turn(const Fields& message, Json& messages) {
  std::vector<std::string> texts;
  const size_t before = messages.size();
  for_each_block(message, "content", [&](const std::string& type, const Fields& block) {
    if (type == "text") return texts.push_back(block.required_text("text"));
    if (type != "tool_result") refuse_block(type, block);
    const char* mark = block.flag("is_error").value_or(false) ? "Error: " : "";
    messages.push_back({{"role", "tool"},
                        {"tool_call_id", block.required_text("tool_use_id")},
                        {"content", mark + joined_blocks(block_texts(block, "content"))}});
  });
  if (texts.empty() && messages.size() > before) return;
  messages.push_back({{"role", "user"}, {"content", joined_blocks(texts)}});
}

Json assistant_turn_of(const Fields& message) {
  Json turn = {{"role", "assistant"}};
  std::vector<std::string> texts;
  std::vector<std::string> thoughts;
  for_each_block(message, "content", [&](const std::string& type, const Fields& block) {
    if (type == "text") {
      texts.push_back(block.required_text("text"));
    } else if (type == "thinking") {
      thoughts.push_back(block.required_text("thinking"));
    } else if (type == "tool_use") {
      Json function = {{"name", block.required_text("name")},
                       {"arguments", block.require("input")}};
      turn["tool_calls"].push_back({{"id", block.required_text("id")},
                                    {"type", "function"},
                                    {"function", std::move(function)}});
    } else if (type != "redacted_thinking") {
      refuse_block(type, block);
    }
  });
  turn["content"] = joined_blocks(texts);
  if (!thoughts.empty()) turn["reasoning_content"] = joined_blocks(thoughts);
  return turn;
}

Json messages_of_turns(const Fields& body) {
  Json messages = Json::array();
  std::vector<std::string> system = block_texts(body, "system");
  std::erase_if(system, [](const std::string& text) { return text.starts_with(kBillingHeader); });
  if (!system.empty()) messages.push_back({{"role", "system"}, {"content", joined_blocks(system)}});
  if (body.array("messages").empty())
    refuse_field("messages", "is empty; give at least one message");
  body.for_each("messages", [&](const Fields& message) {
    const std::string role = message.required_text("role");
    message.require("content");
    if (role == "assistant") return messages.push_back(assistant_turn_of(message));
    // Many templates take a system message only at the top, and moving it there would change the
    // prefix with every turn.
    if (role == "user" || role == "system") return add_user_turn(message, messages);
    refuse_field(message.path_of("role"), "is {}; give user or assistant", shown(role));
  });
  return messages;
}

void add_tool_fields(const Fields& body, Json& chat) {
  body.for_each("tools", [&](const Fields& tool) {
    if (tool.text("type").value_or("custom") != "custom") return;  // one of Anthropic's own
    Json function = {{"name", tool.required_text("name")}};
    tool.copy("description", function);
    tool.copy("input_schema", function, "parameters");
    if (tool.flag("strict").value_or(false)) function["strict"] = true;
    chat["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
  });
  const Fields choice = body.object("tool_choice");
  const std::string type = choice.text("type").value_or("auto");
  chat["tool_choice"] = type == "tool"
                            ? Json{{"function", {{"name", choice.required_text("name")}}}}
                            : Json(type == "any" ? "required" : type);
  chat["parallel_tool_calls"] = !choice.flag("disable_parallel_tool_use").value_or(false);
}

void add_output_fields(const Fields& body, Json& chat) {
  const Fields output = body.object("output_config");
  for (const Fields& format : {body.object("output_format"), output.object("format")}) {
    if (format.find("type") == nullptr) continue;
    chat["response_format"] = {{"type", "json_schema"},
                               {"json_schema", {{"schema", format.require("schema")}}}};
  }
  if (const auto effort = output.text("effort")) chat["reasoning_effort"] = *effort;
  if (const auto type = body.object("thinking").text("type")) {
    body.object("chat_template_kwargs");
    for (const char* name : {"enable_thinking", "thinking"}) {
      chat["chat_template_kwargs"][name] = *type != "disabled";
    }
  }
}

}  // namespace

CompletionRequest read_messages_request(const Json& json, const Dialect& dialect) {
  const Fields body(json);
  Json chat = {{"messages", messages_of_turns(body)}};
  chat["continue_final_message"] = chat["messages"].back()["role"] == "assistant";
  copy_shared_fields(body, chat);
  for (const char* name : {"stream", "max_tokens"}) body.copy(name, chat);
  body.copy("stop_sequences", chat, "stop");
  add_tool_fields(body, chat);
  add_output_fields(body, chat);
  CompletionRequest request = read_completion_request(chat, Endpoint::kChat, dialect);
  request.response.endpoint = Endpoint::kMessages;
  return request;
}

}  // namespace tandem::server
