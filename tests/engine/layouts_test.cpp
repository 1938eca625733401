// Every kind of layout under concurrent requests, with a thread for each rank.

#include <gmock/gmock.h>

#include <future>

#include "tests/engine/engines.hpp"
#include "tests/support/errors.hpp"

namespace tandem::test {
namespace {

constexpr int kRequests = 12;

struct Case {
  int tensor;
  int pipeline;
  int data;
  bool expert = false;
  bool dp_attention = false;
  bool large_head = false;
  bool recurrent = false;

  int ranks() const { return tensor * pipeline * (dp_attention ? 1 : data); }

  EngineOptions applied_to(EngineOptions options) const {
    options.tensor_parallel_size = tensor;
    options.pipeline_parallel_size = pipeline;
    options.data_parallel_size = data;
    options.enable_expert_parallel = expert;
    options.enable_dp_attention = dp_attention;
    return options;
  }
};

class Layouts : public testing::TestWithParam<Case> {
 protected:
  Layouts() {
    const std::string vocab = GetParam().large_head ? "2000" : "200";
    folder_.write("config.json", R"({"vocab_size": )" + vocab + R"(, "model_type": "deepseek_v3",
        "hidden_size": 64, "num_hidden_layers": 3, "first_k_dense_replace": 1,
        "num_attention_heads": 4, "intermediate_size": 96, "moe_intermediate_size": 64,
        "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1,
        "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
        "v_head_dim": 16, "tie_word_embeddings": true, "max_position_embeddings": 1000000,
        "num_nextn_predict_layers": 1})");
    if (GetParam().recurrent) {
      folder_.write("config.json", R"({"model_type": "qwen3_5_moe_text", "vocab_size": 200,
        "hidden_size": 64, "num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 32,
        "num_attention_heads": 4, "num_key_value_heads": 2, "linear_num_key_heads": 2,
        "linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32, "mtp_num_hidden_layers": 1,
        "max_position_embeddings": 1000000})");
    }
    draft_.write("config.json", R"({"vocab_size": )" +
                                    std::string(GetParam().large_head ? "2010" : "195") +
                                    R"(, "model_type": "qwen2", "hidden_size": 32,
        "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32})");
    options_.model = folder_.path();
    options_.load_format = LoadFormat::kDummy;
    options_.dtype = Precision::kFloat32;
    options_.max_num_seqs = 8;
    options_.max_num_batched_tokens = 24;
  }

  void run(const std::function<void(Engine&)>& work) const {
    on_ranks(GetParam().ranks(), GetParam().applied_to(options_), work);
  }
  const EngineOptions& options() const { return options_; }
  EngineOptions drafting(Speculation source) const {
    EngineOptions options = GetParam().applied_to(options_);
    options.speculate = source;
    if (source == Speculation::kDraftModel) options.draft_model = draft_.path();
    options.num_speculative_tokens = 4;
    options.adaptive_speculation = false;
    return options;
  }

 private:
  TempFolder folder_;
  TempFolder draft_;
  EngineOptions options_ = demo();
};

std::vector<Token> tokens_of(Generation generation) {
  std::vector<Token> tokens;
  for (const Token& token : generation) tokens.push_back(token);
  return tokens;
}

TEST_P(Layouts, AnswerConcurrentRequestsAsOneRankDoes) {
  Engine alone(options());
  run([&](Engine& engine) {
    std::vector<Generation> together;
    together.reserve(kRequests);
    for (int i = 0; i < kRequests; ++i) together.push_back(engine.generate(numbered(i)));
    for (int i = 0; i < kRequests; ++i) {
      const std::vector<Token> expected = tokens_of(alone.generate(numbered(i)));
      const std::vector<Token> seen = tokens_of(std::move(together[i]));
      ASSERT_EQ(seen.size(), expected.size());
      for (size_t at = 0; at < seen.size(); ++at) {
        ASSERT_EQ(seen[at].id, expected[at].id) << "request " << i << ", token " << at;
        ASSERT_NEAR(seen[at].logprob, expected[at].logprob, 1e-4);
      }
    }
    EXPECT_EQ(engine.metrics().generated_tokens, alone.metrics().generated_tokens);
    EXPECT_EQ(engine.metrics().kv_cache_usage, 0);
    for (const RankStats& rank : engine.rank_stats()) EXPECT_GT(rank.kv_bytes, 0) << rank.rank;
  });
}

/// It shares a prefix with the others, and favours a few tokens, so that n-grams recur.
Request drafted_request(int number) {
  Request request = numbered(number);
  request.prompt_token_ids.insert(request.prompt_token_ids.begin(), 35, 7);
  request.sampling.logit_bias = {{3, 16}, {4, 16}, {198, 14}};
  return request;
}

/// The least memory in which every rank holds one context, so that requests must be pre-empted.
uint64_t least_memory(EngineOptions options, int ranks) {
  uint64_t enough = 4 << 20;
  for (uint64_t step = enough / 2; step >= 4096; step /= 2) {
    options.memory_limit = enough - step;
    try {
      on_ranks(ranks, options, [](Engine&) {});
      enough -= step;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("the model needs"));
    }
  }
  return enough;
}

TEST_P(Layouts, AnswerAsAloneWithDraftsPreemptionPrefixHitsAndCancellations) {
  std::vector<Trace> expected(kRequests);
  run([&](Engine& engine) {
    for (int i = 0; i < kRequests; ++i) expected[i] = trace_of(engine.generate(drafted_request(i)));
  });
  for (const Speculation source :
       {Speculation::kNgram, Speculation::kDraftModel, Speculation::kMtp}) {
    SCOPED_TRACE(static_cast<int>(source));
    EngineOptions options = drafting(source);
    options.max_model_len = 128;
    // And a few recurrent states.
    options.memory_limit =
        least_memory(options, GetParam().ranks()) + (GetParam().recurrent ? 32 << 10 : 0);
    on_ranks(GetParam().ranks(), options, [&](Engine& engine) {
      std::vector<Generation> together;
      together.reserve(kRequests);
      for (int i = 0; i < kRequests; ++i) together.push_back(engine.generate(drafted_request(i)));
      for (int i = 0; i < kRequests; ++i) {
        EXPECT_EQ(trace_of(std::move(together[i])), expected[i]) << "request " << i;
        if (i % 4 != 0) continue;
        Generation cancelled = engine.generate(drafted_request(i));
        for (int at = 0; at < 5; ++at) EXPECT_EQ(cancelled.next().value().id, expected[i][at]);
      }
      const EngineMetrics metrics = engine.metrics();
      EXPECT_GT(metrics.accepted_draft_tokens, 20);
      EXPECT_GT(metrics.draft_tokens, metrics.accepted_draft_tokens + 20);
      EXPECT_GT(metrics.preemptions, 0);
      EXPECT_GT(metrics.cached_prompt_tokens, 0);
    });
  }
}

TEST_P(Layouts, CancelAndStopWithStepsInFlight) {
  const Request endless{.prompt_token_ids = {1, 2, 3}};
  std::vector<Generation> open;
  run([&](Engine& engine) {
    // More than fit at once, so each must have freed its place.
    for (int i = 0; i < 20; ++i) EXPECT_TRUE(engine.generate(endless).next());
    for (int i = 0; i < 4; ++i) EXPECT_TRUE(open.emplace_back(engine.generate(endless)).next());
  });
  for (Generation& generation : open) {
    EXPECT_THAT([&] { trace_of(std::move(generation)); }, Fails(ErrorKind::kStopped, "destroyed"));
  }
}

TEST(MicroBatches, GiveTheBitsOfStepsTooSmallToHalve) {
  const auto logprobs_with = [](int ranks, int step_tokens) {
    EngineOptions options = demo();
    options.max_num_batched_tokens = step_tokens;
    std::vector<float> logprobs;
    on_ranks(ranks, options, [&](Engine& engine) {
      std::vector<Generation> together;
      together.reserve(kRequests);
      for (int i = 0; i < kRequests; ++i)
        together.push_back(engine.generate(numbered(kRequests + i)));
      for (Generation& generation : together) {
        for (const Token& token : generation) logprobs.push_back(token.logprob);
      }
    });
    return logprobs;
  };
  for (const int ranks : {2, 3}) EXPECT_EQ(logprobs_with(ranks, 201), logprobs_with(ranks, 15));
}

TEST(Masks, ServeMoreDraftedRowsThanTheLmHeadTakesAtOnce) {
  EngineOptions options = demo();
  options.speculate = Speculation::kDraftModel;
  options.draft_model = options.model;
  options.adaptive_speculation = false;
  options.max_num_seqs = 48;
  options.max_num_batched_tokens = 512;
  Engine engine(options);
  Request request{.prompt_token_ids = {1, 2, 3}, .max_tokens = 30};
  request.structured_outputs.regex = "[a-z ]{300}";
  request.sampling.temperature = 0.F;
  const Trace alone = trace_of(engine.generate(request));
  std::vector<Generation> together;
  together.reserve(options.max_num_seqs);
  for (int i = 0; i < options.max_num_seqs; ++i) together.push_back(engine.generate(request));
  for (Generation& generation : together) EXPECT_EQ(trace_of(std::move(generation)), alone);
}

std::string name_of(const testing::TestParamInfo<Case>& info) {
  const Case& layout = info.param;
  return "tp" + std::to_string(layout.tensor) + "pp" + std::to_string(layout.pipeline) + "dp" +
         std::to_string(layout.data) + (layout.expert ? "Experts" : "") +
         (layout.dp_attention ? "DpAttention" : "") + (layout.large_head ? "LargeLmHead" : "") +
         (layout.recurrent ? "Recurrent" : "");
}

INSTANTIATE_TEST_SUITE_P(Engine, Layouts,
                         testing::Values(Case{2, 1, 1}, Case{1, 3, 1}, Case{3, 2, 1}, Case{1, 1, 3},
                                         Case{2, 1, 2}, Case{1, 2, 2}, Case{3, 1, 1, true},
                                         Case{4, 1, 2, false, true}, Case{2, 2, 2, true, true},
                                         Case{1, 2, 2, false, false, true},
                                         Case{3, 2, 1, false, false, true},
                                         Case{2, 2, 2, false, true, true},
                                         Case{3, 1, 1, false, false, false, true},
                                         Case{2, 2, 2, true, true, false, true}),
                         name_of);

}  // namespace
}  // namespace tandem::test
