#include "text/template_rules.hpp"

#include "util/strings.hpp"

namespace tandem {
namespace {

Json with_field(const Json& object, const char* name, Json value) {
  jinja::Dict fields = object.dict();
  fields.set(name, std::move(value));
  return Json(std::move(fields));
}

/// A late one stays in place as the user's: moving it up would change the prefix on every turn.
Json with_one_system_message(const Json& given) {
  jinja::List messages;
  for (const Json& message : given.list()) {
    const bool follows_system = messages.size() == 1 && messages[0]["role"].string() == "system";
    if (!is_among(message["role"].string(), {"system", "developer"})) {
      messages.push_back(message);
    } else if (follows_system && messages[0]["content"].is_string() &&
               message["content"].is_string()) {
      messages[0] =
          with_field(messages[0], "content",
                     Json(messages[0]["content"].string() + "\n\n" + message["content"].string()));
    } else {
      messages.push_back(
          with_field(message, "role", Json(std::string(messages.empty() ? "system" : "user"))));
    }
  }
  return Json(std::move(messages));
}

Json with_known_effort(const Json& variables) {
  const Json effort = variables["reasoning_effort"];
  if (!effort.is_string()) return variables;
  if (effort.string() == "none" && !variables["enable_thinking"].is_given()) {
    return with_field(variables, "enable_thinking", Json(false));
  }
  const bool highest = is_among(effort.string(), {"high", "max"});
  if (!highest && !is_among(effort.string(), {"minimal", "none"})) return variables;
  return with_field(variables, "reasoning_effort", Json(std::string(highest ? "xhigh" : "low")));
}

}  // namespace

Conversation within_rules_of(std::string_view source, Conversation conversation) {
  const auto has = [&](std::string_view text) { return source.find(text) != source.npos; };
  if (has("System message must be at the beginning")) {
    conversation.messages = with_one_system_message(conversation.messages);
  }
  if (has("'xhigh'") && !has("'high'"))
    conversation.variables = with_known_effort(conversation.variables);
  return conversation;
}

}  // namespace tandem
