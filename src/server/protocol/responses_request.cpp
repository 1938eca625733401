#include <fmt/ranges.h>

#include "server/protocol/responses.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

std::string qualified_name(const std::string& space, const std::string& name) {
  return space.empty() ? name : space + "__" + name;
}

/// A string, or text parts, which are joined as a chat's are.
std::string item_text(const Fields& item, const char* name) {
  const Json* given = item.find(name);
  if (given == nullptr || !given->is_array()) return item.text(name).value_or("");
  std::vector<std::string> parts;
  item.for_each(name, [&](const Fields& part) {
    const std::string type = part.required_text("type");
    if (!type.ends_with("text") && type != "refusal") {
      refuse_field(part.path_of("type"), "is {}, which is not supported; send only text",
                   shown(type));
    }
    parts.push_back(part.required_text(type == "refusal" ? "refusal" : "text"));
  });
  return fmt::format("{}", fmt::join(parts, "\n"));
}

/// Builds a chat's messages. Neighbouring reasoning, text and calls make one assistant turn.
class ItemReader {
 public:
  void add_message(const std::string& role, const std::string& text) {
    const bool system = role == "system" || role == "developer";
    if (role == "assistant") {
      append(assistant_turn()["content"], text);
    } else if (system && messages_.size() == 1 && messages_[0]["role"] == "system") {
      append(messages_[0]["content"], text);
    } else {
      // Many templates take a system message only at the top.
      const char* own = system && messages_.empty() ? "system" : "user";
      messages_.push_back({{"role", own}, {"content", text}});
    }
  }

  void add(const Fields& item) {
    const std::string type = item.text("type").value_or("message");
    if (type == "message") {
      const std::string role = item.required_text("role");
      if (!is_among(role, {"system", "developer", "user", "assistant"})) {
        refuse_field(item.path_of("role"), "is {}; give system, developer, user or assistant",
                     shown(role));
      }
      item.require("content");
      add_message(role, item_text(item, "content"));
    } else if (type == "reasoning") {
      const std::string text =
          item_text(item, item.array("content").empty() ? "summary" : "content");
      if (!text.empty()) append(assistant_turn()["reasoning_content"], text);
    } else if (type == "function_call") {
      add_call(item, item.required_text("arguments"));
    } else if (type == "custom_tool_call") {
      add_call(item, to_text({{"input", item.required_text("input")}}));
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      item.require("output");
      messages_.push_back({{"role", "tool"},
                           {"tool_call_id", item.required_text("call_id")},
                           {"content", item_text(item, "output")}});
    } else {
      refuse_field(
          item.path_of("type"),
          "is {}, which is not supported; send messages, reasoning, calls and their outputs",
          shown(type));
    }
  }

  Json take() { return std::move(messages_); }

 private:
  static void append(Json& field, const std::string& text) {
    if (field.is_null()) field = "";
    auto& own = field.get_ref<std::string&>();
    own.append(own.empty() || text.empty() ? "" : "\n\n").append(text);
  }

  Json& assistant_turn() {
    if (messages_.empty() || messages_.back()["role"] != "assistant") {
      messages_.push_back({{"role", "assistant"}});
    }
    return messages_.back();
  }

  void add_call(const Fields& item, const std::string& arguments) {
    const std::string name =
        qualified_name(item.text("namespace").value_or(""), item.required_text("name"));
    assistant_turn()["tool_calls"].push_back(
        {{"id", item.required_text("call_id")},
         {"type", "function"},
         {"function", {{"name", name}, {"arguments", arguments}}}});
  }

  Json messages_ = Json::array();
};

Json messages_of_input(const Fields& body) {
  ItemReader reader;
  if (const auto instructions = body.text("instructions"); instructions && !instructions->empty()) {
    reader.add_message("system", *instructions);
  }
  const Json& input = body.require("input");
  if (input.is_string()) {
    reader.add_message("user", input.get<std::string>());
  } else {
    body.for_each("input", [&](const Fields& item) { reader.add(item); });
  }
  Json messages = reader.take();
  if (messages.empty()) refuse_field("input", "is empty; give text, or at least one message");
  return messages;
}

Json function_of_tool(const ResponsesTool& tool) {
  Json function = {{"name", tool.function_name()}};
  tool.fields.copy("description", function);
  if (tool.custom) {
    function["parameters"] = Json::parse(
        R"({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})");
  } else {
    tool.fields.copy("parameters", function);
  }
  if (tool.fields.flag("strict").value_or(false)) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

void translate_constraints(const Fields& body, Json& chat) {
  const Fields format = body.object("text").object("format");
  if (const std::string type = format.text("type").value_or("text"); type != "text") {
    if (type != "json_object" && type != "json_schema") {
      refuse_field("text.format.type", "is {}; give text, json_object or json_schema", shown(type));
    }
    chat["response_format"] = {{"type", type}};
    if (type == "json_schema")
      chat["response_format"]["json_schema"]["schema"] = format.require("schema");
  }
  if (const Json* given = body.find("tool_choice"); given != nullptr && given->contains("name")) {
    const Fields choice = body.object("tool_choice");
    const std::string name =
        qualified_name(choice.text("namespace").value_or(""), choice.required_text("name"));
    chat["tool_choice"] = {{"function", {{"name", name}}}};
  }
}

void refuse_stored_state(const Fields& body) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (body.find(name) == nullptr || asks_nothing(body.require(name))) continue;
    refuse_field(name, "is not supported, as nothing is stored; send the whole history as input");
  }
  if (body.flag("background").value_or(false)) {
    refuse_field("background", "is not supported, as nothing is stored; leave it out");
  }
}

}  // namespace

std::string ResponsesTool::function_name() const {
  return qualified_name(space, fields.required_text("name"));
}

void for_each_tool(const Fields& body, const std::function<void(const ResponsesTool&)>& visit) {
  const auto offer = [&](const Fields& tool, const std::string& space) {
    const std::string type = tool.required_text("type");
    if (type == "function" || type == "custom") visit({tool, space, type == "custom"});
  };
  body.for_each("tools", [&](const Fields& tool) {
    if (tool.required_text("type") != "namespace") return offer(tool, "");
    tool.for_each("tools",
                  [&](const Fields& member) { offer(member, tool.required_text("name")); });
  });
}

CompletionRequest read_responses_request(const Json& json, const Dialect& dialect) {
  const Fields body(json);
  refuse_stored_state(body);
  Json chat = {{"messages", messages_of_input(body)}};
  for_each_tool(
      body, [&](const ResponsesTool& tool) { chat["tools"].push_back(function_of_tool(tool)); });
  for (const char* name : {"stream", "tool_choice", "parallel_tool_calls", "stop"})
    body.copy(name, chat);
  copy_shared_fields(body, chat);
  translate_constraints(body, chat);
  if (const auto most = body.integer("max_output_tokens", 1)) chat["max_tokens"] = *most;
  if (const auto effort = body.object("reasoning").text("effort"))
    chat["reasoning_effort"] = *effort;

  CompletionRequest request = read_completion_request(chat, Endpoint::kChat, dialect);
  if (!request.max_tokens_field.empty()) request.max_tokens_field = "max_output_tokens";
  Json repeated = {
      {"parallel_tool_calls", true}, {"tool_choice", "auto"}, {"tools", Json::array()}};
  for (const char* name : {"parallel_tool_calls", "tool_choice", "tools", "instructions",
                           "max_output_tokens", "metadata", "text", "temperature", "top_p"}) {
    body.copy(name, repeated);
  }
  request.response.endpoint = Endpoint::kResponses;
  request.response.repeated = std::make_shared<Json>(std::move(repeated));
  return request;
}

}  // namespace tandem::server
