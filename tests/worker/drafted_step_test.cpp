// Drafted steps on two emulated GPUs, each queued behind the last. Part of step_test.cpp's program.

#include <gmock/gmock.h>

#include "tandem/mpi.hpp"
#include "tests/emulator/tally.hpp"
#include "tests/support/files.hpp"
#include "tests/worker/drafted_run.hpp"

namespace tandem::test {
namespace {

struct Outcome {
  std::vector<std::pair<int32_t, float>> tokens_and_drafts;
  int64_t steps = 0;
  int64_t accepted = 0;
  int64_t rejected = 0;
  uint64_t replays = 0;
  emulator::Tally tally;
};

class DraftedSteps : public testing::TestWithParam<std::tuple<Speculation, bool>> {
 protected:
  DraftedSteps() {
    target_.write("config.json", R"({"model_type": "deepseek_v3", "hidden_size": 64,
        "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64,
        "n_routed_experts": 0, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 32, "v_head_dim": 16, "num_nextn_predict_layers": 1})");
    draft_.write("config.json", R"({"model_type": "qwen2", "hidden_size": 32, "vocab_size": 60,
        "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 64})");
  }

  Outcome run(bool eager) const {
    const auto [source, dp_attention] = GetParam();
    Control control(mpi::ranks(MPI_COMM_WORLD), Seconds(300));
    Rank rank({.model = target_.path(),
               .device = Device::kCuda,
               .load_format = LoadFormat::kDummy,
               .tensor_parallel_size = 2,
               .data_parallel_size = dp_attention ? 2 : 1,
               .enable_dp_attention = dp_attention,
               .max_model_len = 64,
               .max_num_seqs = 4,
               .max_num_batched_tokens = 32,
               .enforce_eager = eager,
               .speculate = source,
               .draft_model = source == Speculation::kDraftModel ? draft_.path() : "",
               .num_speculative_tokens = 2,
               .adaptive_speculation = false},
              control, {});
    // Three tokens share the odds, so that every source is right now and then.
    const auto request = [](RequestId id, int32_t tokens, float penalty) {
      return Submission{.id = id,
                        .prompt = {1, 2, 3, 1, 1, 2, 2, 3, 3, 1, 3, 2, 1},
                        .max_tokens = tokens,
                        .sampling = {.seed = id, .temperature = 2, .frequency_penalty = penalty},
                        .biases = {{1, 30}, {2, 30}, {3, 30}}};
    };
    emulator::take_tally();
    Outcome outcome;
    for (const StepResult& result :
         run_to_the_end(rank, {request(0, 30, 0), request(1, 22, 0.5F), request(2, 9, 0)})) {
      ++outcome.steps;
      for (size_t i = 0; i < result.tokens.size(); ++i)
        note(result.tokens[i], result.drafts[i], outcome);
    }
    outcome.tally = emulator::take_tally();
    outcome.replays = rank.worker().graph_replays();
    return outcome;
  }

 private:
  static void note(const std::vector<SampledToken>& tokens, const Drafts& drafts,
                   Outcome& outcome) {
    for (const SampledToken& token : tokens) {
      EXPECT_EQ(token.finite, 1);
      outcome.tokens_and_drafts.emplace_back(token.id, token.logprob);
    }
    for (int32_t i = 0; i < drafts.count; ++i) {
      outcome.tokens_and_drafts.emplace_back(drafts.ids[i], drafts.chances[i]);
    }
    outcome.accepted += tokens.size() > 1 ? 1 : 0;
    outcome.rejected += tokens.size() < 3 ? 1 : 0;
  }

  TempFolder target_;
  TempFolder draft_;
};

TEST_P(DraftedSteps, ReplayAsGraphsWithTheEagerResult) {
  const Outcome eager = run(true);
  const Outcome graphed = run(false);
  EXPECT_EQ(graphed.tokens_and_drafts, eager.tokens_and_drafts);
  EXPECT_GT(graphed.accepted, 5);
  EXPECT_GT(graphed.rejected, 5);
  EXPECT_EQ(eager.replays, 0U);
  EXPECT_GT(graphed.replays, graphed.steps / 2);
  EXPECT_EQ(graphed.tally.waits + graphed.tally.allocations, 0);
}

INSTANTIATE_TEST_SUITE_P(Step, DraftedSteps,
                         testing::Combine(testing::Values(Speculation::kNgram,
                                                          Speculation::kDraftModel,
                                                          Speculation::kMtp),
                                          testing::Bool()));

}  // namespace
}  // namespace tandem::test
