#include "text/conversation.hpp"

#include "core/error.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

using jinja::Dict;
using jinja::List;

constexpr std::string_view kMessageExample = R"({"role": "user", "content": "Hello"})";

Json from_structs(const std::vector<Message>& messages) {
  List items;
  size_t bytes = 0;
  for (const Message& message : messages) {
    utf8::require_valid(message.role, fmt::format("the role of message {}", items.size() + 1));
    utf8::require_valid(message.content, fmt::format("message {}", items.size() + 1));
    bytes += message.role.size() + message.content.size() + 6 * jinja::kItemBytes;
    if (bytes > jinja::kMaxValueBytes) {
      refuse("the messages exceed {} MiB; shorten them", jinja::kMaxValueBytes >> 20);
    }
    Dict fields;
    fields.set("role", Json(message.role));
    fields.set("content", Json(message.content));
    items.emplace_back(std::move(fields));
  }
  return Json(std::move(items));
}

Json joined_text(const List& parts, size_t number) {
  std::string text;
  for (const Json& part : parts) {
    const Json type = part["type"];
    if (type.is_string() && type.string() != "text") {
      refuse("message {} has a content part of type '{}', which is not supported; send only text",
             number, type.string());
    }
    if (!type.is_string() || !part["text"].is_string()) {
      refuse(R"(message {} has a malformed content part; write {{"type": "text", "text": "..."}})",
             number);
    }
    if (&part != parts.data()) text += '\n';
    text += part["text"].string();
  }
  return Json(std::move(text));
}

Json checked_message(const Json& message, size_t number) {
  if (!message.is_dict()) {
    refuse("message {} is {}; write an object such as {}", number, message.describe(),
           kMessageExample);
  }
  if (!message["role"].is_string() || !message["role"].truthy()) {
    refuse("message {} has no role; write it like {}", number, kMessageExample);
  }
  if (!message["content"].is_given() && message["role"].string() != "assistant") {
    refuse("message {} has no content; write it like {}", number, kMessageExample);
  }
  if (!message["content"].is_list()) return message;
  Dict fields = message.dict();
  fields.set("content", joined_text(message["content"].list(), number));
  return Json(std::move(fields));
}

Json read_messages(const Request& request) {
  const Json given = request.messages_json.empty()
                         ? from_structs(request.messages)
                         : parse_json(request.messages_json, "the list of messages");
  if (!given.is_list() || !given.truthy()) {
    refuse("the messages are {}; give a JSON array such as [{}]",
           given.is_list() ? "empty" : "not an array", kMessageExample);
  }
  List messages;
  for (const Json& message : given.list()) {
    messages.push_back(checked_message(message, messages.size() + 1));
  }
  return Json(std::move(messages));
}

Json read_tools(const std::string& text) {
  Json tools = text.empty() ? Json::none() : parse_json(text, "the list of tools");
  if (tools.is_none()) return tools;
  if (!tools.is_list()) refuse("the tools are not an array; give a JSON array of definitions");
  for (size_t i = 0; i < tools.list().size(); ++i) {
    const Json& tool = tools.list()[i];
    if (!tool.is_dict()) refuse("tool {} is {}; give a JSON object", i + 1, tool.describe());
  }
  return tools;
}

Json with_defaults(const Json& variables, const Json& defaults) {
  if (!defaults.is_dict()) return variables;
  Dict all = defaults.dict();
  for (const auto& [name, value] : variables.dict()) all.set(name, value);
  return Json(std::move(all));
}

}  // namespace

Json read_variables(const std::string& text, const char* name) {
  Json variables = text.empty() ? Json::none() : parse_json(text, name);
  if (variables.is_none()) return Json(Dict());
  if (!variables.is_dict()) {
    refuse(R"({} is not an object; write it like {{"enable_thinking": false}})", name);
  }
  // In transformers these are not variables: they steer apply_chat_template itself.
  for (const char* key : {"messages", "chat_template"}) {
    if (variables[key].truthy()) refuse("'{}' in {} is not supported; remove it", key, name);
  }
  return variables;
}

Conversation::Conversation(const Request& request, const Json& default_variables)
    : messages(read_messages(request)),
      tools(read_tools(request.tools_json)),
      variables(
          with_defaults(read_variables(request.chat_template_kwargs_json, "chat_template_kwargs"),
                        default_variables)),
      continues(request.continue_final_message || variables["continue_final_message"].truthy()) {
  if (continues && variables["add_generation_prompt"].truthy()) {
    refuse("continue_final_message and add_generation_prompt are both true; set only one");
  }
  if (tools.is_none() && variables["tools"].is_given()) tools = variables["tools"];
}

}  // namespace tandem
