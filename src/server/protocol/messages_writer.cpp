#include "server/protocol/messages.hpp"

namespace tandem::server {
namespace {

/// Clients send it back unread, and some drop a block whose signature is empty.
constexpr const char* kSignature = "unsigned";

class MessagesWriter final : public ResponseWriter {
 public:
  explicit MessagesWriter(std::string model) : model_(std::move(model)) {}

  void open(const Passage& /*first*/, const Usage& usage, Events& events) override {
    emit("message_start", {{"message", message(Json::array(), {}, usage)}}, events);
  }

  void add(const Passage& passage, const Usage& usage, bool /*last*/, Events& events) override {
    add_text("thinking", passage.reply.reasoning, events);
    const std::vector<ToolCall>& calls = passage.reply.calls;
    const bool goes_on = !calls.empty() && calls[0].name.empty();
    if (goes_on) add_call(calls[0], events);
    add_text("text", passage.reply.content, events);
    for (const ToolCall& call : std::span(calls).subspan(goes_on ? 1 : 0)) add_call(call, events);
    if (!passage.ending) return;
    if (passage.ending == Ending::kAbort) return fail(shutdown_error(), usage, events);
    stop_block(events);
    emit("message_delta", {{"delta", stop_of(passage)}, {"usage", counts_of(usage)}}, events);
    emit("message_stop", Json::object(), events);
  }

  void fail(const ApiError& error, const Usage& /*usage*/, Events& events) override {
    events.push_back(server_event("error", error.anthropic_body()));
  }

  std::string whole(std::span<const Passage* const> passages, const Usage& usage) override {
    const Reply& reply = passages[0]->reply;
    Json blocks = Json::array();
    if (!reply.reasoning.empty()) {
      blocks.push_back(
          {{"type", "thinking"}, {"thinking", reply.reasoning}, {"signature", kSignature}});
    }
    if (!reply.content.empty()) blocks.push_back({{"type", "text"}, {"text", reply.content}});
    for (const ToolCall& call : reply.calls) {
      blocks.push_back(tool_use(call, Json::parse(call.arguments)));
    }
    return to_text(message(std::move(blocks), *passages[0], usage));
  }

 private:
  static Json tool_use(const ToolCall& call, Json input) {
    return {{"type", "tool_use"},
            {"id", random_id("toolu_")},
            {"name", call.name},
            {"input", std::move(input)}};
  }

  static Json stop_of(const Passage& passage) {
    const bool named = passage.ending == Ending::kStop && !passage.stop_string.empty();
    const char* reason = named                                  ? "stop_sequence"
                         : passage.ending == Ending::kToolCalls ? "tool_use"
                         : passage.ending == Ending::kLength    ? "max_tokens"
                                                                : "end_turn";
    return {{"stop_reason", passage.ending ? Json(reason) : Json()},
            {"stop_sequence", named ? Json(passage.stop_string) : Json()}};
  }

  /// Anthropic counts cached tokens apart from the other input.
  static Json counts_of(const Usage& usage) {
    return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
            {"cache_read_input_tokens", usage.cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", usage.completion_tokens}};
  }

  static void emit(const char* type, const Json& fields, Events& events) {
    Json event = {{"type", type}};
    event.update(fields);
    events.push_back(server_event(type, to_text(event)));
  }

  Json message(Json blocks, const Passage& passage, const Usage& usage) const {
    Json message = {
        {"id", random_id("msg_")}, {"type", "message"}, {"role", "assistant"}, {"model", model_}};
    message.update(stop_of(passage));
    message["usage"] = counts_of(usage);
    message["content"] = std::move(blocks);
    return message;
  }

  void start_block(const Json& block, Events& events) {
    stop_block(events);
    open_ = block["type"].get<std::string>();
    emit("content_block_start", {{"index", index_}, {"content_block", block}}, events);
  }

  void emit_delta(const Json& delta, Events& events) const {
    emit("content_block_delta", {{"index", index_}, {"delta", delta}}, events);
  }

  void stop_block(Events& events) {
    if (open_.empty()) return;
    if (open_ == "thinking")
      emit_delta({{"type", "signature_delta"}, {"signature", kSignature}}, events);
    emit("content_block_stop", {{"index", index_++}}, events);
    open_.clear();
  }

  void add_call(const ToolCall& call, Events& events) {
    if (!call.name.empty()) start_block(tool_use(call, Json::object()), events);
    emit_delta({{"type", "input_json_delta"}, {"partial_json", call.arguments}}, events);
  }

  void add_text(const std::string& type, const std::string& text, Events& events) {
    if (text.empty()) return;
    if (open_ != type) {
      Json block = {{"type", type}, {type, ""}};
      if (type == "thinking") block["signature"] = "";
      start_block(block, events);
    }
    emit_delta({{"type", type + "_delta"}, {type, text}}, events);
  }

  std::string model_;
  std::string open_;  // the type of the block that has not stopped
  int index_ = 0;
};

}  // namespace

std::unique_ptr<ResponseWriter> messages_writer(std::string model) {
  return std::make_unique<MessagesWriter>(std::move(model));
}

}  // namespace tandem::server
