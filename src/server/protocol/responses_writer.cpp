#include <ctime>
#include <map>

#include "server/protocol/responses.hpp"

namespace tandem::server {
namespace {

/// A whole response is what the events of its stream would have built.
class ResponsesWriter final : public ResponseWriter {
 public:
  ResponsesWriter(const ResponseOptions& options, std::string model)
      : response_(*options.repeated) {
    response_.update({{"id", random_id("resp_")},
                      {"object", "response"},
                      {"created_at", std::time(nullptr)},
                      {"model", std::move(model)},
                      {"status", "in_progress"},
                      {"error", nullptr},
                      {"incomplete_details", nullptr},
                      {"usage", nullptr},
                      {"output", Json::array()}});
    for_each_tool(Fields(*options.repeated), [&](const ResponsesTool& tool) {
      tools_[tool.function_name()] = {tool.space, tool.fields.required_text("name"), tool.custom};
    });
  }

  void open(const Passage& /*first*/, const Usage& /*usage*/, Events& events) override {
    for (const char* type : {"created", "in_progress"})
      emit(type, {{"response", response_}}, events);
  }

  void add(const Passage& passage, const Usage& usage, bool /*last*/, Events& events) override {
    add_text(Item::kReasoning, passage.reply.reasoning, events);
    const std::vector<ToolCall>& calls = passage.reply.calls;
    const bool goes_on = !calls.empty() && calls[0].name.empty();
    if (goes_on) add_call(calls[0], events);
    add_text(Item::kMessage, passage.reply.content, events);
    for (const ToolCall& call : std::span(calls).subspan(goes_on ? 1 : 0)) add_call(call, events);
    if (!passage.ending) return;
    if (passage.ending == Ending::kAbort) return fail(shutdown_error(), usage, events);
    const bool cut = passage.ending == Ending::kLength;
    if (cut) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    // Clients expect an answer to hold some item.
    if (open_ == Item::kNone && response_["output"].empty()) open_text(Item::kMessage, events);
    close_item(cut ? "incomplete" : "completed", events);
    end(cut ? "incomplete" : "completed", usage, events);
  }

  void fail(const ApiError& error, const Usage& usage, Events& events) override {
    if (sequence_number_ == 0) open({}, usage, events);
    close_item("incomplete", events);
    response_["error"] = {{"code", "server_error"}, {"message", error.what()}};
    end("failed", usage, events);
  }

  std::string whole(std::span<const Passage* const> passages, const Usage& usage) override {
    Events unsent;
    add(*passages[0], usage, true, unsent);
    return to_text(response_);
  }

 private:
  enum class Item { kNone, kReasoning, kMessage, kFunctionCall, kCustomCall };

  struct Tool {
    std::string space;
    std::string name;
    bool custom = false;
  };

  void emit(const std::string& type, const Json& fields, Events& events) {
    const std::string name = "response." + type;
    Json event = {{"type", name}, {"sequence_number", sequence_number_++}};
    event.update(fields);
    events.push_back(server_event(name, to_text(event)));
  }

  void emit_in_item(const std::string& type, Json fields, Events& events) {
    fields.update({{"item_id", item_["id"]}, {"output_index", response_["output"].size()}});
    if (open_ == Item::kReasoning || open_ == Item::kMessage) fields["content_index"] = 0;
    if (type.starts_with("output_text")) fields["logprobs"] = Json::array();
    emit(type, fields, events);
  }

  void begin_item(Json item, Events& events) {
    item_ = std::move(item);
    item_["status"] = "in_progress";
    emit("output_item.added", {{"output_index", response_["output"].size()}, {"item", item_}},
         events);
  }

  void end_item(const char* status, Events& events) {
    item_["status"] = status;
    emit("output_item.done", {{"output_index", response_["output"].size()}, {"item", item_}},
         events);
    response_["output"].push_back(std::move(item_));
  }

  std::string text_type() const {
    return open_ == Item::kMessage ? "output_text" : "reasoning_text";
  }

  Json part() const {
    Json part = {{"type", text_type()}, {"text", text_}};
    if (open_ == Item::kMessage) part["annotations"] = Json::array();
    return part;
  }

  void open_text(Item kind, Events& events) {
    Json item =
        kind == Item::kMessage
            ? Json{{"id", random_id("msg_")}, {"type", "message"}, {"role", "assistant"}}
            : Json{{"id", random_id("rs_")}, {"type", "reasoning"}, {"summary", Json::array()}};
    item["content"] = Json::array();
    begin_item(std::move(item), events);
    open_ = kind;
    if (kind == Item::kMessage) emit_in_item("content_part.added", {{"part", part()}}, events);
  }

  void add_text(Item kind, const std::string& text, Events& events) {
    if (text.empty()) return;
    if (open_ != kind) {
      close_item("completed", events);
      open_text(kind, events);
    }
    text_ += text;
    emit_in_item(text_type() + ".delta", {{"delta", text}}, events);
  }

  void close_item(const char* status, Events& events) {
    if (open_ == Item::kNone) return;
    if (open_ == Item::kFunctionCall) {
      item_["arguments"] = text_;
      emit_in_item("function_call_arguments.done", {{"name", item_["name"]}, {"arguments", text_}},
                   events);
    } else if (open_ == Item::kCustomCall) {
      item_["input"] = custom_input(text_);
      emit_in_item("custom_tool_call_input.delta", {{"delta", item_["input"]}}, events);
      emit_in_item("custom_tool_call_input.done", {{"input", item_["input"]}}, events);
    } else {
      emit_in_item(text_type() + ".done", {{"text", text_}}, events);
      if (open_ == Item::kMessage) emit_in_item("content_part.done", {{"part", part()}}, events);
      item_["content"].push_back(part());
    }
    end_item(status, events);
    open_ = Item::kNone;
    text_.clear();
  }

  /// The `input` that a custom tool was told to take, or else all that the model wrote.
  static std::string custom_input(const std::string& arguments) {
    const Json input = parse_object(arguments).value_or(Json::object()).value("input", Json());
    return input.is_string() ? input.get<std::string>() : arguments;
  }

  void open_call(const std::string& name, Events& events) {
    close_item("completed", events);
    const auto known = tools_.find(name);
    const Tool tool = known != tools_.end() ? known->second : Tool{.name = name};
    const char* key = tool.custom ? "input" : "arguments";
    const std::string type = tool.custom ? "custom_tool_call" : "function_call";
    Json item = {{"id", random_id(tool.custom ? "ctc_" : "fc_")},
                 {"type", type},
                 {"call_id", random_id("call_")},
                 {"name", tool.name},
                 {key, ""}};
    if (!tool.space.empty()) item["namespace"] = tool.space;
    begin_item(std::move(item), events);
    open_ = tool.custom ? Item::kCustomCall : Item::kFunctionCall;
  }

  void add_call(const ToolCall& call, Events& events) {
    if (!call.name.empty()) open_call(call.name, events);
    text_ += call.arguments;
    if (open_ == Item::kFunctionCall)
      emit_in_item("function_call_arguments.delta", {{"delta", call.arguments}}, events);
  }

  void end(const char* status, const Usage& usage, Events& events) {
    response_["status"] = status;
    response_["usage"] = {{"input_tokens", usage.prompt_tokens},
                          {"input_tokens_details",
                           {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}}},
                          {"output_tokens", usage.completion_tokens},
                          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}},
                          {"total_tokens", usage.prompt_tokens + usage.completion_tokens}};
    emit(status, {{"response", response_}}, events);
  }

  Json response_;
  std::map<std::string, Tool> tools_;  // by the name that the model knows
  Json item_;                          // that follows the response's output
  Item open_ = Item::kNone;            // its kind
  std::string text_;
  int64_t sequence_number_ = 0;
};

}  // namespace

std::unique_ptr<ResponseWriter> responses_writer(const ResponseOptions& options,
                                                 std::string model) {
  return std::make_unique<ResponsesWriter>(options, std::move(model));
}

}  // namespace tandem::server
