// An input that begins with a brace is a request's body, for every route and dialect. Any other is
// a model's answer, for the reply parser.

#include <array>
#include <string>

#include "core/request_limits.hpp"
#include "server/protocol/api_error.hpp"
#include "server/protocol/completion_request.hpp"
#include "server/protocol/json.hpp"
#include "server/protocol/response_writer.hpp"
#include "tests/fuzz/target.hpp"
#include "text/conversation.hpp"
#include "util/utf8.hpp"

namespace tandem::fuzz {
namespace {

using namespace server;

template <typename Read>
bool is_served(const Read& read) {
  try {
    return passes(read);
  } catch (const ApiError& error) {
    require(error.status() == 400, "a bad body gets a 400");
    require(server::Json::accept(error.body()), "an error's body is JSON");
    return false;
  }
}

void read_completion(const server::Json& body, Endpoint endpoint, const Dialect& dialect) {
  const CompletionRequest request = read_completion_request(body, endpoint, dialect);
  const size_t choices = request.prompts.size() * request.n;
  require(choices >= 1 && choices <= kMaxChoices, "the number of choices is bounded");
  check_settings(request.settings);
  if (endpoint == Endpoint::kText) return;
  const Conversation as_the_engine_reads(request.prompts.front());
  const Passage passage{.reply = {"a", "b", {{"f", R"({"input": "c"})"}}},
                        .ending = Ending::kToolCalls};
  const std::string answer =
      ResponseWriter::make(request.response, "m", {})->whole(std::array{&passage}, {});
  require(server::Json::accept(answer), "a response is JSON");
}

bool read_body(std::string_view text) {
  static const Dialect dialects[] = {Dialect::of("tools <tool_call> <think> reasoning_effort"),
                                     Dialect::of(std::string(marker::kDeepSeekCall) + "```json"),
                                     Dialect::of("<function= <parameter="),
                                     Dialect::of("tools ipython \"parameters\""), Dialect()};
  server::Json body;
  if (!is_served([&] { body = parse_body(text); })) return false;
  require(to_text(body) == to_text(server::Json::parse(text)), "a body reads as in the library");
  is_served([&] { read_tokenize_request(body, Dialect()); });
  bool served = is_served([&] { read_completion(body, Endpoint::kText, Dialect()); });
  for (const Dialect& dialect : dialects) {
    for (const Endpoint endpoint : {Endpoint::kChat, Endpoint::kResponses, Endpoint::kMessages}) {
      served |= is_served([&] { read_completion(body, endpoint, dialect); });
    }
  }
  return served;
}

bool is_json_object(const std::string& text) {
  // The library would pass over a byte-order mark, and over all that follows a NUL.
  return text.starts_with('{') && text.find('\0') == std::string::npos &&
         server::Json::accept(text);
}

void read_reply(std::string_view text, Reasoning reasoning, ToolFormat format) {
  static const auto tools = std::make_shared<server::Json>(server::Json::parse(
      R"({"f": {"properties": {"s": {"type": ["string", "null"]}, "n": {"type": "integer"}}}})"));
  const auto read = [&](bool in_parts) {
    ReplyParser parser(reasoning, {format, tools, in_parts});
    Reply reply;
    parser.push(text, reply);
    parser.finish(reply);
    return reply;
  };
  const Reply reply = read(false);
  const Reply streamed = read(true);
  require(streamed.calls.size() >= reply.calls.size(), "a stream loses no call");
  for (const ToolCall& call : streamed.calls) {
    require(!call.name.empty() && utf8::valid_size(call.arguments) == call.arguments.size(),
            "a call's parts are whole characters, after its name");
  }
  for (const ToolCall& call : reply.calls) {
    require(!call.name.empty() && is_json_object(call.arguments), "a call is whole and valid");
  }
  for (const std::string& part : {reply.reasoning, reply.content}) {
    require(utf8::valid_size(part) == part.size(), "no character is cut");
  }
  if (reasoning == Reasoning::kNever && reply.calls.empty()) {
    require(reply.content == text, "an answer with no call is all content");
  }
}

}  // namespace

bool accepts(std::string_view input) {
  if (input.starts_with('{')) return read_body(input);
  std::string text;  // as the engine streams it
  utf8::append_repaired(text, input);
  for (const Reasoning reasoning : {Reasoning::kNever, Reasoning::kMayOpen, Reasoning::kOpen}) {
    for (const ToolFormat format : {ToolFormat::kQwen, ToolFormat::kDeepSeekV3,
                                    ToolFormat::kQwenXml, ToolFormat::kLlama, ToolFormat::kDsml}) {
      read_reply(text, reasoning, format);
    }
  }
  return true;
}

}  // namespace tandem::fuzz
