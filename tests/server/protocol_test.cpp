#include <gmock/gmock.h>

#include <atomic>
#include <fstream>

#include "server/protocol/api.hpp"
#include "server/protocol/api_error.hpp"
#include "server/protocol/json.hpp"
#include "tests/support/files.hpp"
#include "util/files.hpp"

namespace tandem::server {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

const Dialect kQwenDialect = Dialect::of("{{ tools }} <tool_call> </think>");
const Dialect kDeepSeek = Dialect::of(std::string(marker::kDeepSeekCall));
const std::string kTools = R"("tools": [{"type": "function", "function": {"name": "f"}}])";
const std::string kPastCall = R"("messages": [{"role": "assistant", "content": null, "tool_calls":
    [{"id": "1", "function": {"name": "f", "arguments": "{\"b\": 1, \"a\": 2}"}}]}])";

CompletionRequest read(const std::string& fields, Endpoint endpoint = Endpoint::kChat,
                       const Dialect& dialect = kQwenDialect) {
  Json body = parse_body(R"({"prompt": "a", "messages": [{"role": "user", "content": "a"}]})");
  body.update(parse_body("{" + fields + "}"));
  return read_completion_request(body, endpoint, dialect);
}

/// The field that the 400 names.
std::string refused(const std::string& fields, Endpoint endpoint = Endpoint::kChat,
                    const Dialect& dialect = kQwenDialect) {
  try {
    read(fields, endpoint, dialect);
  } catch (const ApiError& error) {
    EXPECT_EQ(error.status(), 400);
    const Json param = Json::parse(error.body())["error"]["param"];
    if (param.is_null()) return error.what();
    EXPECT_THAT(error.what(), testing::StartsWith(param.get<std::string>()));
    return param;
  }
  return "nothing";
}

TEST(Requests, AWrongOrUnsupportedFieldIsNamed) {
  const std::pair<std::string, std::string> cases[] = {
      {"n", "0"},
      {"n", "1025"},
      {"n", "1.5"},
      {"max_tokens", "1e99"},
      {"max_completion_tokens", "0"},
      {"temperature", "\"hot\""},
      {"seed", "[]"},
      {"stream", "\"yes\""},
      {"stream_options", "1"},
      {"stop", "[1]"},
      {"stop_token_ids", "[4294967297]"},
      {"logit_bias", R"({"1x": 1})"},
      {"logit_bias", R"({"99999999999": 1})"},
      {"top_logprobs", "2"},
      {"messages", "[]"},
      {"messages", "null"},
      {"messages", "{}"},
      {"chat_template_kwargs", "[]"},
      {"response_format", R"("json")"},
      {"guided_choice", "[1]"},
      {"tool_choice", R"({"type": "function", "function": {"name": "f"}})"},
      {"best_of", "2"},
      {"prompt_logprobs", "21"},
      {"echo", "true"},
      {"max_tokens", "0"}};
  for (const auto& [name, value] : cases) {
    EXPECT_EQ(refused(fmt::format("\"{}\": {}", name, value)), name) << value;
  }
  EXPECT_EQ(refused(R"("messages": [1])"), "messages[0]");
  EXPECT_EQ(refused(R"("messages": [{"role": "robot", "content": ""}])"), "messages[0].role");
  EXPECT_EQ(refused(R"("messages": [{"role": "user"}])"), "messages[0].content");
  EXPECT_EQ(refused(kTools, Endpoint::kChat, Dialect()), "tools");
  for (const std::string prompt : {"\"\"", "[]", "[[]]", "[1, \"a\"]", "[\"a\", 1]", "[-1]", "5"}) {
    EXPECT_EQ(refused("\"prompt\": " + prompt, Endpoint::kText), "prompt") << prompt;
  }
  EXPECT_EQ(refused(R"("prompt_logprobs": 0, "stream": true)"), "prompt_logprobs");
  EXPECT_EQ(refused(R"("prompt": ["a", "b"], "n": 513)", Endpoint::kText), "prompt");
}

TEST(Requests, FieldsThatAskForNothingAreAccepted) {
  const CompletionRequest request = read(R"(
      "response_format": {"type": "text"}, "best_of": 1, "length_penalty": 1.0, "tools": [],
      "tool_choice": "auto", "stop": "", "seed": -1, "n": null, "store": true, "metadata": {},
      "max_tokens": 5.0, "guided_json": null, "guided_regex": "", "guided_choice": [], "modalities": [],
      "structured_outputs": {"json_object": false}, "allowed_token_ids": [], "function_call": "auto",
      "truncate_prompt_tokens": 0, "chat_template": "", "reasoning_effort": "")");
  EXPECT_TRUE(request.settings.structured_outputs.empty());
  EXPECT_EQ(request.settings.max_tokens, 5);
  EXPECT_TRUE(request.settings.stop.empty());
  EXPECT_FALSE(request.settings.sampling.seed);
}

TEST(Requests, OnlyTextCompletionsHaveADefaultLength) {
  EXPECT_FALSE(read("").settings.max_tokens);
  EXPECT_EQ(read("", Endpoint::kText).settings.max_tokens, 16);
  EXPECT_FALSE(read(R"("max_tokens": null)", Endpoint::kText).settings.max_tokens);
}

TEST(Requests, JsonHasLimitsWhichStringsDoNotCountTowards) {
  const auto nested = [](int depth) {
    return "\"x\": " + std::string(depth, '[') + std::string(depth, ']');
  };
  EXPECT_EQ(refused(nested(63)), "nothing");
  EXPECT_THAT(refused(nested(64)), HasSubstr("64 deep"));
  EXPECT_EQ(refused(R"("x": "\")" + std::string(100, '[') + "\""), "nothing");
  std::string keys = "\"x\": 1";
  for (int i = 0; i < kMaxJsonKeys; ++i) keys += fmt::format(", \"{}\": 1", i);
  EXPECT_THAT(refused(keys), HasSubstr("2048 keys"));
}

TEST(Requests, PastCallsTakeTheShapeThatTheTemplateReads) {
  EXPECT_THAT(read(kPastCall).prompts[0].messages_json,
              AllOf(HasSubstr(R"("content":"")"), HasSubstr(R"("arguments":{"b":1,"a":2})")));
  EXPECT_THAT(read(kPastCall, Endpoint::kChat, kDeepSeek).prompts[0].messages_json,
              AllOf(HasSubstr(R"("content":null)"), HasSubstr(R"("arguments":"{\"b\": 1,)")));
}

TEST(Requests, PastReasoningReachesTheTemplateUnderEitherName) {
  for (const char* name : {"reasoning", "reasoning_content"}) {
    const auto past = fmt::format(R"("messages": [{{"role": "assistant", "{}": "a"}}])", name);
    EXPECT_THAT(read(past).prompts[0].messages_json, HasSubstr(R"("reasoning_content":"a")"));
  }
}

TEST(Requests, ToolsAreDescribedOnlyIfTheTemplateDoesNotListThem) {
  EXPECT_THAT(read(kTools).prompts[0].messages_json, Not(HasSubstr("system")));
  EXPECT_THAT(read(kTools, Endpoint::kChat, kDeepSeek).prompts[0].messages_json,
              HasSubstr(R"({"role":"system","content":"## Tools\n{\"name\":\"f\"})"));
}

TEST(Dialects, ThePromptsEndDecidesWhereReasoningBegins) {
  EXPECT_EQ(kQwenDialect.reasoning_after("assistant\n"), Reasoning::kMayOpen);
  EXPECT_EQ(kQwenDialect.reasoning_after("<think>\n"), Reasoning::kOpen);
  EXPECT_EQ(kQwenDialect.reasoning_after("<think>\n\n</think>\n\n"), Reasoning::kNever);
  EXPECT_EQ(Dialect().reasoning_after("assistant\n"), Reasoning::kNever);
}

TEST(Dialects, ANamedParserOverridesTheTemplateOrIsRefused) {
  EXPECT_EQ(Dialect::of("tools <tool_call>", {.tool_call = "qwen3_coder"}).tool_format,
            ToolFormat::kQwenXml);
  const Dialect named = Dialect::of("", {.tool_call = "hermes"});
  EXPECT_THAT(read(kTools, Endpoint::kChat, named).prompts[0].messages_json, HasSubstr("## Tools"));
  EXPECT_THROW(Dialect::of("", {.tool_call = "qwen3_coder"}), Error);
}

/// The demo's weights and tokenizer under each published template.
TEST(Dialects, PublishedTemplatesAreRecognisedAndRenderACall) {
  const auto models = test::published_models();
  if (!models) GTEST_SKIP() << "TANDEM_TEST_MODELS is not set";
  const std::tuple<const char*, ToolFormat, bool> cases[] = {
      {"Qwen2.5-7B-Instruct", ToolFormat::kQwen, false},
      {"Qwen3-8B", ToolFormat::kQwen, true},
      {"DeepSeek-V3", ToolFormat::kDeepSeekV3, false},
      {"DeepSeek-R1", ToolFormat::kDeepSeekV3, true},
      {"DeepSeek-V3.1", ToolFormat::kDeepSeekV31, true},
      {"../newer-models/Qwen3-Coder", ToolFormat::kQwenXml, false},
      {"../newer-models/Qwen3.5-0.8B", ToolFormat::kQwenXml, true},
      {"../newer-models/Llama-3.1-8B-Instruct", ToolFormat::kLlama, false}};
  for (const auto& [name, format, reasons] : cases) {
    SCOPED_TRACE(name);
    const test::TempFolder folder;
    std::filesystem::copy(test::demo_model(), folder.path());
    if (const auto file = *models / name / "chat_template.jinja"; std::filesystem::exists(file)) {
      folder.write("chat_template.jinja", read_text_file(file));
    } else {
      const Json config = Json::parse(std::ifstream(*models / name / "tokenizer_config.json"));
      folder.write("chat_template.jinja", config["chat_template"].get<std::string>());
    }
    const Engine engine({.model = folder.path(), .device = Device::kCpu});
    const Dialect dialect = Dialect::of(engine.info().chat_template);
    EXPECT_EQ(dialect.tool_format, format);
    EXPECT_EQ(dialect.reasons, reasons);

    // What the template writes for a call, the parser reads back.
    std::string turns = kPastCall;
    turns.insert(turns.find('[') + 1, R"({"role": "user", "content": "a"},)");
    const Request past =
        read(fmt::format("{},{}", turns, kTools), Endpoint::kChat, dialect).prompts[0];
    ReplyParser parser(Reasoning::kNever, {format});
    Reply reply;
    // Some templates show an example of a call first, and Llama's has no marker before one.
    const std::string text = engine.tokenize(past).text;
    const bool has_example = format == ToolFormat::kQwenXml || format == ToolFormat::kLlama;
    const char* call = format == ToolFormat::kLlama ? R"({"name": "f")" : "<tool_call>";
    parser.push(text.substr(has_example ? text.rfind(call) : 0), reply);
    EXPECT_THAT(reply.calls, testing::ElementsAre(ToolCall{"f", R"({"b": 1, "a": 2})"}));
  }
}

TEST(Api, AnswersWithNoTransport) {
  Engine engine({.model = test::demo_model(), .device = Device::kCpu});
  Api api(engine, {.model_names = {"demo"}, .max_open_choices = 1});
  const char* body = R"({"messages": [{"role": "user", "content": "Thank you"}]})";
  std::atomic<bool> woken = false;
  const std::unique_ptr<Completion> completion = api.complete(Endpoint::kChat, body);
  EXPECT_THAT([&] { api.complete(Endpoint::kChat, body); },
              testing::Throws<ApiError>(testing::Property(&ApiError::status, 429)));
  completion->on_ready([&] { woken = true; });
  for (std::vector<std::string> chunks; !completion->done();) {
    ASSERT_TRUE(poll_until([&] { return woken.exchange(false); }, Seconds(0), Seconds(60)));
    if (completion->advance(chunks)) woken = true;
  }
  EXPECT_EQ(Json::parse(completion->body())["choices"][0]["message"]["content"],
            "You are welcome.");
  EXPECT_NO_THROW(api.complete(Endpoint::kChat, body));
}

TEST(StatusLine, CoversTheTimeSinceTheLastAndIsEmptyWhenIdle) {
  const EngineMetrics before{.steps = 5, .prompt_tokens = 50, .compute_seconds = 1};
  EXPECT_EQ(status_line(before, before, Seconds(10)), "");
  const EngineMetrics now{.running_requests = 2,
                          .waiting_requests = 3,
                          .kv_cache_usage = 0.25,
                          .steps = 105,
                          .prompt_tokens = 250,
                          .cached_prompt_tokens = 50,
                          .generated_tokens = 400,
                          .compute_seconds = 4,
                          .network_seconds = 0.6,
                          .waiting_seconds = 0.4};
  EXPECT_EQ(status_line(before, now, Seconds(10)),
            "prompt 15.0 tok/s, generation 40.0 tok/s; 2 running, 3 queued; KV cache 25.0%, "
            "prefix hits 25%; step 40.0 ms: compute 75%, network 15%, waiting 10%");
}

}  // namespace
}  // namespace tandem::server
