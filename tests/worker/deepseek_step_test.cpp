// What a step of DeepSeek-V3 launches and sends, on two emulated GPUs.

#include <gmock/gmock.h>

#include "runtime/rank.hpp"
#include "tandem/mpi.hpp"
#include "tests/emulator/tally.hpp"
#include "tests/support/files.hpp"

namespace tandem::test {
namespace {

constexpr int kV3Hidden = 128;
constexpr int kV3Vocab = 4096;

/// One step, in which each sequence has so many `rows`. They alternate between DP groups.
emulator::Tally v3_step(int layers, bool dp_attention, const std::vector<int>& rows,
                        const SamplingSettings& sampling = {}) {
  const TempFolder folder;
  folder.write("config.json", fmt::format(R"({{"model_type": "deepseek_v3", "hidden_size": {},
      "vocab_size": {}, "num_hidden_layers": {}, "num_attention_heads": 2, "intermediate_size": 256,
      "first_k_dense_replace": 0, "n_routed_experts": 16, "num_experts_per_tok": 8, "n_group": 2,
      "topk_group": 1, "moe_intermediate_size": 256, "q_lora_rank": 128, "kv_lora_rank": 64,
      "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32,
      "quantization_config": {{"quant_method": "fp8", "weight_block_size": [128, 128]}}}})",
                                          kV3Hidden, kV3Vocab, layers));
  Control control(mpi::ranks(MPI_COMM_WORLD), Seconds(300));
  Rank rank({.model = folder.path(),
             .device = Device::kCuda,
             .load_format = LoadFormat::kDummy,
             .tensor_parallel_size = 2,
             .enable_dp_attention = dp_attention,
             .max_model_len = 16,
             .max_num_seqs = 4,
             .max_num_batched_tokens = 32,
             .enforce_eager = true},
            control, {});
  StepPlan plan;
  for (int i = 0; i < std::ssize(rows); ++i) {
    plan.sequences.push_back({.slot = 2 * i,
                              .logit_rows = 1,
                              .sampling = sampling,
                              .tokens = std::vector(rows[i], 5 + i),
                              .pages = {i},
                              .dp_group = dp_attention ? i : 0});
  }
  emulator::take_tally();
  rank.worker().start(plan);
  const emulator::Tally tally = emulator::take_tally();
  EXPECT_EQ(rank.worker().collect().tokens.at(0).at(0).finite, 1);
  rank.worker().finish();
  return tally;
}

TEST(DeepSeekStep, AnMoeLayerDecodesInTwelveLaunches) {
  for (const bool dp_attention : {false, true}) {
    EXPECT_EQ(v3_step(2, dp_attention, {1, 1}).launches - v3_step(1, dp_attention, {1, 1}).launches,
              12);
  }
}

TEST(DeepSeekStep, DpAttentionSendsHalfOfWhatTwoAllReducesDo) {
  // Between two ranks, an all-reduce has each send all rows once.
  constexpr double kTwoAllReduces = 2 * 12 * kV3Hidden * 2;
  for (const std::vector<int>& rows : {std::vector{6, 6}, {12}}) {
    EXPECT_EQ(v3_step(2, true, rows).wire_bytes - v3_step(1, true, rows).wire_bytes,
              kTwoAllReduces / 2);
  }
}

TEST(DeepSeekStep, TopPGathersNoWholeRows) {
  const double greedy = v3_step(1, false, {1}).wire_bytes;
  EXPECT_EQ(v3_step(1, false, {1}, {.temperature = 0.6F, .top_p = 0.95F}).wire_bytes,
            greedy + sizeof(Masses));
}

}  // namespace
}  // namespace tandem::test
