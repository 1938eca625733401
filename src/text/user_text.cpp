#include "text/user_text.hpp"

#include <algorithm>

#include "util/strings.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

/// U+FDD0. Where the text has one itself, it is doubled.
constexpr std::string_view kEscape = "\xEF\xB7\x90";

bool mentions(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return text.find(part) != text.npos; });
}

/// DeepSeek's role tokens are not special.
bool frames_turns(const AddedToken& token, std::string_view chat_template) {
  const bool has_bars = token.content.starts_with("<|") || token.content.starts_with("<｜");
  return token.special || (has_bars && mentions(chat_template, {token.content}));
}

}  // namespace

UserText::UserText(const std::vector<AddedToken>& tokens, std::string_view chat_template) {
  const auto add = [&](std::string_view content, bool own, bool user) {
    const AddedToken numbered{.id = static_cast<TokenId>(contents_.size())};
    contents_.emplace_back(content);
    if (own) in_own_turns_.add(content, numbered);
    if (user) in_user_text_.add(content, numbered);
    in_tool_output_.add(content, numbered);
  };
  add(kEscape, true, true);
  for (const AddedToken& token : tokens) {
    const bool frames = frames_turns(token, chat_template);
    const bool is_tag =
        mentions(token.content, {"think>", "tool_call", "tool▁call", "tool▁sep", "DSML"});
    if (utf8::count_characters(token.content) > 1 &&
        (frames || mentions(token.content, {"tool_response"}))) {
      add(token.content, frames && !is_tag, frames);
    }
  }
}

Json UserText::escaped(const Json& value, const AddedTokenFinder& finder) const {
  if (value.is_string()) {
    std::string text;
    finder.split(
        value.string(),
        [&](TokenId id) {
          const std::string_view token = contents_[id];
          const size_t first = utf8::front(token).size;
          text.append(token.substr(0, first)).append(kEscape).append(token.substr(first));
        },
        [&](std::string_view plain) { text += plain; });
    return text.size() == value.string().size() ? value : Json(std::move(text));
  }
  if (value.is_list()) {
    jinja::List items;
    for (const Json& item : value.list()) items.push_back(escaped(item, finder));
    return Json(std::move(items));
  }
  if (!value.is_dict()) return value;
  jinja::Dict fields;
  for (const auto& [key, item] : value.dict())
    fields.set(escaped(key, finder), escaped(item, finder));
  return Json(std::move(fields));
}

Conversation UserText::escaped(Conversation conversation) const {
  jinja::List messages;
  for (const Json& message : conversation.messages.list()) {
    const std::string role = message["role"].string();
    const bool own = is_among(role, {"assistant", "system", "developer"});
    messages.push_back(escaped(message, own              ? in_own_turns_
                                        : role == "tool" ? in_tool_output_
                                                         : in_user_text_));
  }
  jinja::Dict variables;
  for (const auto& [name, value] : conversation.variables.dict()) {
    variables.set(name, name.string().ends_with("_token") ? value : escaped(value, in_user_text_));
  }
  conversation.messages = Json(std::move(messages));
  conversation.tools = escaped(conversation.tools, in_user_text_);
  conversation.variables = Json(std::move(variables));
  return conversation;
}

std::string UserText::unescaped(std::string_view text) {
  std::string plain;
  for (size_t at = text.find(kEscape); at != text.npos; at = text.find(kEscape)) {
    const bool doubled = text.substr(at + kEscape.size()).starts_with(kEscape);
    plain += text.substr(0, doubled ? at + kEscape.size() : at);
    text.remove_prefix(at + (doubled ? 2 : 1) * kEscape.size());
  }
  return plain.append(text);
}

}  // namespace tandem
