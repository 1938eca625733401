#include <gmock/gmock.h>

#include <cmath>
#include <future>

#include "tests/engine/engines.hpp"
#include "tests/support/errors.hpp"

namespace tandem::test {
namespace {

TEST(Engine, TwoShareAProcessAndAgree) {
  Engine first(demo());
  Engine second(demo());
  const Request request{.messages = {{"user", "Who are you?"}}};
  Generation unread = first.generate(request);
  const std::string text = text_of(second.generate(request));
  EXPECT_THAT(text, testing::HasSubstr("Tandem"));
  EXPECT_EQ(text_of(std::move(unread)), text);
}

TEST(Engine, ARequestIsTheSameAloneAndAmongOthersThatPreemptIt) {
  for (const int ranks : {1, 3}) {
    EngineOptions options = demo();
    options.max_model_len = 96;
    options.max_num_seqs = 8;
    options.max_num_batched_tokens = 24;
    options.enable_prefix_caching = false;
    std::vector<Trace> alone(16);
    uint64_t roomy = 0;
    on_ranks(ranks, options, [&](Engine& engine) {
      for (int i = 0; i < 16; ++i) alone[i] = trace_of(engine.generate(numbered(i)));
      for (const RankStats& rank : engine.rank_stats()) {
        roomy = std::max(roomy, rank.weight_bytes + 2 * rank.kv_bytes + 400'000);
      }
    });
    options.memory_limit = roomy;
    options.enable_prefix_caching = true;
    on_ranks(ranks, options, [&](Engine& engine) {
      std::vector<std::future<Trace>> together(16);
      for (int i = 0; i < 16; ++i) {
        together[i] = std::async(std::launch::deferred, trace_of, engine.generate(numbered(i)));
      }
      for (int i = 0; i < 16; ++i) EXPECT_EQ(together[i].get(), alone[i]) << "request " << i;
      const EngineMetrics metrics = engine.metrics();
      EXPECT_GT(metrics.preemptions, 0);
      EXPECT_GT(metrics.cached_prompt_tokens, 0);
      EXPECT_EQ(metrics.kv_cache_usage, 0);
      EXPECT_EQ(metrics.network_seconds > 0, ranks > 1);
    });
  }
}

TEST(Engine, StopsOnlyAfterMinTokens) {
  Engine engine(demo());
  Request request{.messages = {{"user", "Who are you?"}}, .max_tokens = 99};
  const Trace whole = trace_of(engine.generate(request));
  request.min_tokens = static_cast<int>(whole.size());
  EXPECT_GT(trace_of(engine.generate(request)).size(), whole.size());

  request.min_tokens = 0;
  request.stop_token_ids = {whole[3]};
  EXPECT_EQ(trace_of(engine.generate(request)), Trace(whole.begin(), whole.begin() + 4));

  const TokenId letter = engine.tokenize({.prompt = "x"}).token_ids.at(0);
  EXPECT_EQ(text_of(engine.generate({.prompt = "a",
                                     .sampling = {.logit_bias = {{letter, 100.F}}},
                                     .stop = {"xx"},
                                     .min_tokens = 5})),
            "xxx");
}

TEST(Engine, WakesAnEventLoop) {
  Engine engine(demo());
  std::promise<void> woken;
  Generation generation = engine.generate({.prompt = "a", .max_tokens = 1});
  generation.on_ready([&] { woken.set_value(); });
  woken.get_future().get();
  EXPECT_TRUE(generation.ready());
  EXPECT_EQ(generation.next().value().finish_reason, FinishReason::kLength);
}

TEST(Engine, DroppingAGenerationFreesItsPlace) {
  const TempFolder folder;
  folder.write("config.json", R"({"model_type": "llama", "hidden_size": 64, "vocab_size": 99,
      "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 64,
      "max_position_embeddings": 1000000})");
  EngineOptions options = demo();
  options.model = folder.path();
  options.load_format = LoadFormat::kDummy;
  options.max_num_seqs = 1;
  Engine engine(options);
  EXPECT_TRUE(engine.generate({.prompt_token_ids = {1}}).next());  // would run for hours
  EXPECT_EQ(trace_of(engine.generate({.prompt_token_ids = {1}, .max_tokens = 3})).size(), 3);

  Generation open = engine.generate({.prompt_token_ids = {1}});
  Generation queued = engine.generate({.prompt_token_ids = {1}});
  auto reader = std::async(std::launch::async, [&] { return queued.next(); });
  queued.cancel();
  EXPECT_FALSE(reader.get());
  { const Engine destroyed = std::move(engine); }
  EXPECT_THAT([&] { trace_of(std::move(open)); }, Fails(ErrorKind::kStopped, "destroyed"));
}

TEST(Engine, ABadRequestFailsAlone) {
  EngineOptions options = demo();
  options.max_model_len = 32;
  on_ranks(2, options, [](Engine& engine) {
    Generation good = engine.generate({.prompt_token_ids = std::vector(31, 1), .ignore_eos = true});
    const auto asking = [&](const Request& request) {
      return [&engine, request] { engine.generate(request); };
    };
    EXPECT_THAT(asking({}), Refuses("empty"));
    EXPECT_THAT(asking({.prompt = "a", .prompt_token_ids = {1}}), Refuses("2 prompts"));
    EXPECT_THAT(asking({.prompt_token_ids = std::vector(32, 1)}), Refuses("32 tokens"));
    EXPECT_THAT(asking({.prompt = std::string(64, '7')}), Refuses("has 64 tokens", "holds 32"));
    EXPECT_THAT(asking({.prompt = std::string(65, '7')}), Refuses("over 64 tokens", "holds 32"));
    EXPECT_THAT(asking({.prompt_token_ids = {-1}}), Refuses("id -1"));
    EXPECT_THAT(asking({.prompt = "a", .sampling = {.top_p = 0.F}}), Refuses("top_p is 0"));
    EXPECT_THAT(asking({.prompt = "a", .sampling = {.temperature = std::nanf("")}}),
                Refuses("temperature"));
    EXPECT_THAT(asking({.prompt = "a", .stop = {"\xFF"}}), Refuses("stop string"));
    EXPECT_THAT(asking({.prompt = "a", .max_tokens = 0}), Refuses("max_tokens"));
    EXPECT_THAT(asking({.prompt = "a", .top_logprobs = 21}), Refuses("logprobs", "20"));
    EXPECT_EQ(good.next().value().finish_reason, FinishReason::kLength);
    EXPECT_FALSE(good.next());
  });
}

TEST(Engine, TheContextShrinksToFitUnlessItWasAskedFor) {
  EngineOptions options = demo();
  options.max_num_seqs = 1;
  options.max_num_batched_tokens = 4;
  Engine unlimited(options);
  options.memory_limit = unlimited.rank_stats()[0].weight_bytes + 100'000;
  std::string warnings;
  options.on_log = [&](LogLevel level, std::string_view line) {
    if (level == LogLevel::kWarning) warnings += line;
  };
  const int fitted = Engine(options).info().max_model_len;
  EXPECT_LT(fitted, unlimited.info().max_model_len);
  EXPECT_THAT(warnings, testing::HasSubstr(std::to_string(fitted) + " tokens"));

  options.max_model_len = fitted + 16;
  EXPECT_THAT([&] { Engine refused(options); }, Refuses("needs", "of weights", "--max-model-len"));
}

TEST(Engine, AFaultOnOneRankIsThrownOnAll) {
  run_on_ranks(3, [](const std::shared_ptr<Transport>& transport) {
    EngineOptions options = demo();
    options.tensor_parallel_size = 3;
    std::promise<std::string> reported;
    options.on_fault = [&](const Error& fault) { reported.set_value(fault.what()); };
    Engine engine(options, transport);
    if (engine.rank() == 0) {
      engine.fail({ErrorKind::kSystem, "the roof leaks"});
      EXPECT_THAT([&] { engine.generate({.prompt = "a"}); }, Fails(ErrorKind::kSystem, "roof"));
    } else {
      EXPECT_THAT([&] { engine.wait(); }, Fails(ErrorKind::kRank, "rank 0 on", "roof"));
    }
    EXPECT_THAT(reported.get_future().get(), testing::HasSubstr("roof"));
  });
}

TEST(Engine, ACallerIsFreedFromAStuckEngine) {
  const auto released = std::make_shared<std::atomic<bool>>(false);
  EngineOptions options = demo();
  options.stall_timeout_seconds = 0.5;
  options.on_progress = [released](const Progress&) { released->wait(false); };
  EXPECT_THAT([&] { Engine stuck(options); }, Fails(ErrorKind::kSystem, "is stuck", "loading"));
}

TEST(Engine, RanksWithDifferentOptionsAllRefuse) {
  run_on_ranks(2, [](const std::shared_ptr<Transport>& transport) {
    EngineOptions options = demo();
    options.dtype = transport->rank() == 0 ? Precision::kFloat16 : Precision::kFloat32;
    EXPECT_THAT([&] { Engine refused(options, transport); },
                Refuses("--dtype", "float16", "float32", "rank 1"));
  });
}

}  // namespace
}  // namespace tandem::test
