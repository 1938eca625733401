#include "server/protocol/chat_prompt.hpp"

#include "server/protocol/api_error.hpp"

namespace tandem::server {
namespace {

std::string required_text(const Fields& fields, const char* name) {
  fields.require(name);
  return *fields.text(name);
}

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
    const std::string type = required_text(part, "type");
    if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal") {
      refuse_field(path, "has type {}, which is not supported; send only text", shown(type));
    }
    text += required_text(part, type == "refusal" ? "refusal" : "text");
  }
  return text;
}

/// OpenAI sends arguments as a string. Most templates print them as JSON, and need an object.
Json read_past_call(Json call, const std::string& path, const Dialect& dialect) {
  const Fields function = Fields(call, path).object("function");
  required_text(function, "name");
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
  const std::string role = required_text(fields, "role");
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
  const Fields function = fields.object("function");
  required_text(function, "name");
  if (function.flag("strict").value_or(false)) {
    refuse_field(function.path_of("strict"),
                 "is not supported, as arguments are not held to the schema; leave it out");
  }
}

/// DeepSeek's templates write calls but list no tools, and leave that to the system message.
void describe_tools(const Json& tools, ToolFormat format, Json& messages) {
  std::string text = "## Tools\n";
  for (const Json& tool : tools) text += to_text(tool.at("function")) + "\n";
  text += fmt::format(
      "\nTo call a tool, write exactly:\n{}{}{}{}{}{}{}", marker::kDeepSeekCalls,
      marker::kDeepSeekCall, format == ToolFormat::kDeepSeekV3 ? "function" : "NAME",
      marker::kDeepSeekSeparator,
      format == ToolFormat::kDeepSeekV3 ? "NAME\n```json\nARGUMENTS\n```" : "JSON_ARGUMENTS",
      marker::kDeepSeekCallEnd, marker::kDeepSeekCallsEnd);
  if (Json& first = messages.front(); first["role"] == "system" && first["content"].is_string()) {
    first["content"] = first["content"].get<std::string>() + "\n\n" + text;
  } else {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", text}});
  }
}

Json read_variables(const Fields& body, const Dialect& dialect) {
  Json variables = Json::object();
  if (const std::optional<bool> add = body.flag("add_generation_prompt")) {
    variables["add_generation_prompt"] = *add;
  }
  if (const std::optional<std::string> effort = body.text("reasoning_effort")) {
    if (dialect.knows_reasoning_effort) {
      variables["reasoning_effort"] = *effort;
    } else if (*effort == "none") {
      variables["enable_thinking"] = variables["thinking"] = false;
    } else {
      refuse_field("reasoning_effort",
                   "is {}, but this model has no such levels; give \"none\" or leave it out",
                   shown(*effort));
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

  Request request;
  const Json& tools = body.array("tools");
  for (size_t i = 0; i < tools.size(); ++i) check_tool(tools[i], fmt::format("tools[{}]", i));
  if (!tools.empty()) {
    request.tools_json = to_text(tools);
    const Json* choice = body.find("tool_choice");
    if (dialect.is_deepseek() && !dialect.lists_tools && (choice == nullptr || *choice != "none")) {
      describe_tools(tools, dialect.tool_format, messages);
    }
  }
  request.messages_json = to_text(messages);
  request.chat_template_kwargs_json = to_text(read_variables(body, dialect));
  return request;
}

}  // namespace tandem::server
