#include "server/protocol/chat_prompt.hpp"

#include "server/protocol/api_error.hpp"
#include "server/protocol/call_grammar.hpp"

namespace tandem::server {
namespace {

/// Parts are joined by line breaks, as in vLLM.
std::string read_content(const Fields& message) {
  const Json* content = message.find("content");
  if (content == nullptr || !content->is_array()) return message.text("content").value_or("");
  std::string text;
  for (size_t i = 0; i < content->size(); ++i) {
    if (i > 0) text += '\n';
    if ((*content)[i].is_string()) {
      text += (*content)[i].get<std::string>();
      continue;
    }
    const std::string path = fmt::format("{}[{}]", message.path_of("content"), i);
    const Fields part((*content)[i], path);
    const std::string type = part.required_text("type");
    if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal") {
      refuse_field(path, "has type {}, which is not supported; send only text", shown(type));
    }
    text += part.required_text(type == "refusal" ? "refusal" : "text");
  }
  return text;
}

/// OpenAI sends arguments as a string. Most templates print them as JSON, and need an object.
Json read_past_call(Json call, const std::string& path, const Dialect& dialect) {
  const Fields function = Fields(call, path).object("function");
  function.required_text("name");
  const Json* given = function.find("arguments");
  Json arguments = given == nullptr || is_empty_string(*given) ? Json::object() : *given;
  if (dialect.wants_arguments_as_text) {
    if (!arguments.is_string()) arguments = to_text(arguments);
  } else if (arguments.is_string()) {
    if (auto parsed = parse_object(arguments.get<std::string>())) arguments = std::move(*parsed);
  }
  call["function"]["arguments"] = std::move(arguments);
  if (!call.contains("type")) call["type"] = "function";
  return call;
}

Json read_message(const Json& given, const std::string& path, const Dialect& dialect) {
  const Fields fields(given, path);
  const std::string role = fields.required_text("role");
  if (role != "system" && role != "developer" && role != "user" && role != "assistant" &&
      role != "tool") {
    refuse_field(fields.path_of("role"), "is {}; give system, developer, user, assistant or tool",
                 shown(role));
  }
  if (role != "assistant") fields.require("content");
  if (fields.find("function_call") != nullptr) {
    refuse_field(fields.path_of("function_call"), "is not supported; use tool_calls");
  }

  Json message = given;
  if (role == "developer" && !dialect.knows_developer_role) message["role"] = "system";
  message["content"] = read_content(fields);
  // Clients send back either name, and templates read only this one.
  if (const Json* reasoning = fields.find("reasoning");
      reasoning != nullptr && reasoning->is_string() &&
      fields.find("reasoning_content") == nullptr) {
    message["reasoning_content"] = *reasoning;
  }
  message.erase("tool_calls");
  const Json& calls = fields.array("tool_calls");
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::string place = fmt::format("{}[{}]", fields.path_of("tool_calls"), i);
    message["tool_calls"].push_back(read_past_call(calls[i], place, dialect));
  }
  // DeepSeek-V3's template shows a message's calls only if its content is null.
  if (dialect.is_deepseek() && !calls.empty() && is_empty_string(message["content"])) {
    message["content"] = nullptr;
  }
  return message;
}

void check_tool(const Json& tool, const std::string& path) {
  const Fields fields(tool, path);
  if (const std::string type = fields.text("type").value_or("function"); type != "function") {
    refuse_field(fields.path_of("type"), "is {}; only \"function\" is supported", shown(type));
  }
  fields.object("function").required_text("name");
}

/// Templates such as DeepSeek's list no tools, and leave that to the system message.
void describe_tools(const Json& tools, const Dialect& dialect, Json& messages) {
  std::string text = "## Tools\n";
  for (const Json& tool : tools) text += to_text(tool.at("function")) + "\n";
  const CallFrame frame = call_frame(dialect.tool_format, "NAME");
  text +=
      fmt::format("\nTo call a tool, write exactly:\n{}{}{}{}{}",
                  dialect.is_deepseek() ? marker::kDeepSeekCalls : "", frame.begin,
                  dialect.tool_format == ToolFormat::kDeepSeekV3 ? "ARGUMENTS" : "JSON_ARGUMENTS",
                  frame.end, dialect.is_deepseek() ? marker::kDeepSeekCallsEnd : "");
  if (Json& first = messages.front(); first["role"] == "system" && first["content"].is_string()) {
    first["content"] = first["content"].get<std::string>() + "\n\n" + text;
  } else {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", text}});
  }
}

/// For a template that would drop them.
void write_calls_as_text(Json& messages) {
  for (Json& message : messages) {
    auto text = message["content"].get<std::string>();
    for (const Json& call : message.value("tool_calls", Json())) {
      const CallFrame frame = call_frame(ToolFormat::kQwen, call["function"]["name"]);
      text += (text.empty() ? "" : "\n") + frame.begin + to_text(call["function"]["arguments"]) +
              frame.end;
    }
    message["content"] = text;
    message.erase("tool_calls");
  }
}

Json read_variables(const Fields& body, const Dialect& dialect) {
  Json variables = Json::object();
  if (const std::optional<bool> add = body.flag("add_generation_prompt")) {
    variables["add_generation_prompt"] = *add;
  }
  if (const std::optional<std::string> effort = body.text("reasoning_effort");
      effort && !effort->empty()) {
    if (dialect.knows_reasoning_effort) {
      variables["reasoning_effort"] = *effort;
    } else {
      variables["enable_thinking"] = variables["thinking"] = *effort != "none";
    }
  }
  body.object("chat_template_kwargs");
  if (const Json* given = body.find("chat_template_kwargs")) variables.update(*given);
  return variables;
}

}  // namespace

Request read_chat_prompt(const Fields& body, const Dialect& dialect) {
  body.require("messages");
  const Json& given = body.array("messages");
  if (given.empty()) refuse_field("messages", "is empty; give at least one message");
  Json messages = Json::array();
  for (size_t i = 0; i < given.size(); ++i) {
    Json message = read_message(given[i], fmt::format("messages[{}]", i), dialect);
    if (dialect.hides_calls_beside_text && message.contains("tool_calls") &&
        !message["content"].is_null()) {
      messages.push_back({{"role", message["role"]}, {"content", message["content"]}});
      message["content"] = nullptr;
    }
    messages.push_back(std::move(message));
  }

  Request request{.continue_final_message = body.flag("continue_final_message").value_or(false),
                  .add_special_tokens = body.flag("add_special_tokens")};
  const Json& tools = body.array("tools");
  for (size_t i = 0; i < tools.size(); ++i) check_tool(tools[i], fmt::format("tools[{}]", i));
  if (!tools.empty()) {
    request.tools_json = to_text(tools);
    const Json* choice = body.find("tool_choice");
    const bool unknown = !dialect.shows_calls;
    if (!dialect.lists_tools && (dialect.is_deepseek() || unknown) &&
        (choice == nullptr || *choice != "none")) {
      if (unknown) write_calls_as_text(messages);
      describe_tools(tools, dialect, messages);
    }
  }
  request.messages_json = to_text(messages);
  request.chat_template_kwargs_json = to_text(read_variables(body, dialect));
  return request;
}

}  // namespace tandem::server
