// What the Responses and Messages APIs make of requests and replies that the demo model never
// meets.

#include <gmock/gmock.h>

#include "server/protocol/json.hpp"
#include "server/protocol/response_writer.hpp"

namespace tandem::server {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

CompletionRequest translated(Endpoint endpoint, const char* body) {
  return read_completion_request(parse_body(body), endpoint,
                                 Dialect::of("tools <tool_call> <think>"));
}

/// With keys in any order.
void expect_json(const std::string& text, const char* expected) {
  EXPECT_EQ(nlohmann::json::parse(text), nlohmann::json::parse(expected));
}

constexpr const char* kAgentTurn = R"({"instructions": "a", "input": [
    {"role": "developer", "content": [{"type": "input_text", "text": "b"}]},
    {"role": "user", "content": "c"},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "d"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "e"}]},
    {"type": "function_call", "call_id": "1", "namespace": "fs", "name": "ls", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "f"},
    {"type": "custom_tool_call_output", "call_id": "2", "output": "g"},
    {"role": "developer", "content": "h"}],
  "tools": [{"type": "image_generation"}, {"type": "custom", "name": "patch"},
            {"type": "namespace", "name": "fs", "tools": [{"type": "function", "name": "ls"}]}]})";

TEST(Responses, JoinsItemsIntoTurnsAndFlattensTools) {
  const Request prompt = translated(Endpoint::kResponses, kAgentTurn).prompts.at(0);
  expect_json(prompt.messages_json, R"([
      {"role": "system", "content": "a\n\nb"}, {"role": "user", "content": "c"},
      {"role": "assistant", "reasoning_content": "d", "content": "e", "tool_calls": [
        {"id": "1", "type": "function", "function": {"name": "fs__ls", "arguments": {}}},
        {"id": "2", "type": "function", "function": {"name": "patch", "arguments": {"input": "f"}}}]},
      {"role": "tool", "tool_call_id": "2", "content": "g"}, {"role": "user", "content": "h"}])");
  const Json tools = Json::parse(prompt.tools_json);
  ASSERT_EQ(tools.size(), 2);
  EXPECT_EQ(tools[0]["function"]["parameters"]["required"], Json::array({"input"}));
  EXPECT_EQ(tools[1]["function"]["name"], "fs__ls");
}

TEST(Responses, GivesCallsBackUnderTheToolsOwnNamesAndKinds) {
  const Passage passage{.reply = {.calls = {{"fs__ls", "{}"}, {"patch", R"({"input": "x"})"}}},
                        .ending = Ending::kToolCalls};
  const auto writer =
      ResponseWriter::make(translated(Endpoint::kResponses, kAgentTurn).response, "m", {});
  Json output = Json::parse(writer->whole(std::array{&passage}, {}))["output"];
  for (Json& item : output) EXPECT_EQ(item.erase("id") + item.erase("call_id"), 2);
  expect_json(to_text(output), R"([
      {"type": "function_call", "namespace": "fs", "name": "ls", "arguments": "{}", "status": "completed"},
      {"type": "custom_tool_call", "name": "patch", "input": "x", "status": "completed"}])");
}

TEST(Messages, KeepsLaterSystemTurnsInPlaceAndMarksFailedResults) {
  const CompletionRequest request = translated(Endpoint::kMessages, R"({"system": "a", "messages": [
      {"role": "user", "content": [
        {"type": "tool_result", "tool_use_id": "1", "is_error": true, "content": "b"},
        {"type": "text", "text": "c", "cache_control": {"type": "ephemeral"}}]},
      {"role": "system", "content": "d"}], "tools": [{"type": "web_search_20250305", "name": "w"}]})");
  expect_json(request.prompts.at(0).messages_json, R"([{"role": "system", "content": "a"},
      {"role": "tool", "tool_call_id": "1", "content": "Error: b"},
      {"role": "user", "content": "c"}, {"role": "user", "content": "d"}])");
  EXPECT_EQ(request.prompts[0].tools_json, "");
}

TEST(Translations, AStreamThatTheServerEndsIsNoFinishedAnswer) {
  const auto last_event = [](Endpoint endpoint) {
    const auto writer = ResponseWriter::make(
        translated(endpoint, R"({"input": "a", "messages": [{"role": "user", "content": "a"}]})")
            .response,
        "m", {});
    Events events;
    writer->open({}, {}, events);
    writer->add({.reply = {.content = "b"}, .ending = Ending::kAbort}, {}, true, events);
    EXPECT_THAT(events.back(), HasSubstr("shutting down"));
    return events.back();
  };
  EXPECT_THAT(last_event(Endpoint::kResponses), StartsWith("event: response.failed\n"));
  EXPECT_THAT(last_event(Endpoint::kMessages), StartsWith("event: error\n"));
}

TEST(Translations, AnEffortTurnsThinkingOnWhereATemplateHasNoLevels) {
  const Request prompt =
      translated(Endpoint::kResponses, R"({"input": "a", "reasoning": {"effort": "low"}})")
          .prompts.at(0);
  EXPECT_EQ(Json::parse(prompt.chat_template_kwargs_json)["enable_thinking"], true);
}

}  // namespace
}  // namespace tandem::server
