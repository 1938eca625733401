// Offsets past 2^31 values, as in the KV cache of an 80 GB card and the experts of DeepSeek-V3.

#include <cmath>

#include "tests/backend/cuda_subjects.hpp"
#include "tests/backend/latent_layer.hpp"
#include "util/strings.hpp"

namespace tandem::test {
namespace {

constexpr size_t kGiB = 1024 * kMiB;

class FarOffsets : public Ops {
 protected:
  /// Skips the test on a card with less than `gib` free.
  bool has_room(size_t gib) {
    if (device()->memory().free >= gib * kGiB) return true;
    [&] { GTEST_SKIP() << "it needs " << gib << " GiB of GPU memory"; }();
    return false;
  }

  /// Fills only the last weight of a stack that begins past kFarValues.
  std::unique_ptr<Matrix> ending_in(const Stack& last, int64_t count) {
    MatrixFormat format = last.format;
    format.count = count;
    std::unique_ptr<Matrix> matrix = device()->create_matrix(format);
    std::vector<float> values(last.values.values.begin(), last.values.values.end());
    device()->write_rows(
        *matrix, (count - 1) * format.rows,
        TensorView::dense(values.data(), DType::kFloat32, format.rows, format.cols));
    return matrix;
  }

 private:
  const ScopedVariable large_card_{"TANDEM_EMULATOR_MIB", "81920"};
};

INSTANTIATE_TEST_SUITE_P(Cuda, FarOffsets, testing::ValuesIn(cuda_subjects(missing_gpu)),
                         subject_name);

TEST_P(FarOffsets, InAKvCache) {
  if (!has_room(17)) return;
  device().spread_out();
  const AttentionShape shape{128, {0, 2, 3}, {activation(), true}};
  AttentionLayer layer(device(), shape, {random(19, 7 * 128, activation())});
  EXPECT_TRUE(layer.step_matches({{0, {0, 18}}}));
  EXPECT_TRUE(layer.step_matches({{0, {18, 19}}}));
}

TEST_P(FarOffsets, InALatentCache) {
  if (!has_room(21)) return;
  const MlaShape shape{3, 64, 32, 16, 16, {activation(), true}};
  renew_device(shape.limits(18)).spread_out();
  MlaLayer layer(device(), shape, {19}, random_);
  EXPECT_TRUE(layer.step_matches(MlaLayer::Op::kAttendAbsorbed, {{0, {0, 18}}}));
  EXPECT_TRUE(layer.step_matches(MlaLayer::Op::kAttendAbsorbed, {{0, {18, 19}}}));
}

TEST_P(FarOffsets, BetweenTheRowsOfAGemm) {
  if (!has_room(13)) return;
  for (const DType out_type : sum_types()) {
    renew_device(Device::kDenseLimits).spread_out();
    const Grid x = random(3, 40, activation());
    const Grid weight = random(17, 40, activation());
    const TensorView sum = device().blank(3, 17, out_type);
    device()->linear(device().put(x, activation()), device().matrix(weight, activation()), nullptr,
                     sum);
    EXPECT_TRUE(
        within(device().get(sum), stored_as(out_type, reference::linear(exactly(x), weight))));
  }
}

TEST_P(FarOffsets, InAStackOfExperts) {
  if (!has_room(13)) return;
  constexpr int32_t kHidden = 8192;
  constexpr int32_t kWidth = 264;
  static_assert(int64_t{kMaxExperts - 1} * kHidden * kWidth > Device::kFarValues);
  OpLimits limits = limits_for(1, {{kWidth, kHidden}});
  limits.experts = kMaxExperts;
  limits.chosen_experts = 1;
  limits.expert_width = kWidth;
  limits.hidden = kHidden;
  renew_device(limits);
  // Sparse, so that the bounds stay tight.
  const Stack gate_up = random_stack(random_, {2 * kWidth, kHidden, DType::kBFloat16}, 0.002);
  const Stack down = random_stack(random_, {kHidden, kWidth, DType::kBFloat16}, 0.02);
  const auto far_gate_up = ending_in(gate_up, kMaxExperts);
  const auto far_down = ending_in(down, kMaxExperts);
  const Grid x = random(1, kHidden, activation());
  const TensorView sum = device().put(Grid(1, kHidden), DType::kFloat32);
  device()->add_experts(device().put(x, activation(), kAligned),
                        device().put(std::vector<ExpertChoice>{{kMaxExperts - 1, 1}}), 1,
                        {*far_gate_up, *far_down, 0}, sum);
  const Bounded both = stored_as(activation(), reference::linear(exactly(x), gate_up.values));
  const Bounded inner = stored_as(activation(), reference::gated(both));
  EXPECT_TRUE(
      within(device().get(sum), stored_as(activation(), reference::linear(inner, down.values))));
}

TEST_P(FarOffsets, InTheScalesOfGroups) {
  if (!has_room(19)) return;
  const Stack last = random_stack(random_, {1, 16384, {DType::kFloat4, 1, 16, DType::kFloat8}});
  MatrixFormat format = last.format;
  const auto token = static_cast<int32_t>(Device::kFarValues / (format.cols / 16));
  format.rows = token + 1;
  const auto table = device()->create_matrix(format);
  device().write_groups(last, *table, token);
  const TensorView out = device().blank(1, format.cols, DType::kFloat32);
  device()->embed(device().batch({{.tokens = {token}}}), {}, *table, 0, out);
  EXPECT_TRUE(within(device().get(out), exactly(last.values)));
}

TEST_P(FarOffsets, InThePenaltyHistory) {
  if (!has_room(9)) return;
  constexpr int32_t kVocab = 4096;
  constexpr auto kSlot = static_cast<int32_t>(Device::kFarValues / kVocab);
  const Buffer history = device()->allocate((Device::kFarValues + kVocab) * sizeof(uint32_t));
  const SamplerState state{device().put(std::vector<int32_t>(kSlot + 1)),
                           reinterpret_cast<uint32_t*>(history.get()), kVocab};
  const Batch batch = device().batch({{.slot = kSlot,
                                       .tokens = {7},
                                       .prompt_tokens = 1,
                                       .logit_rows = {0},
                                       .sampling = {.repetition_penalty = 2}}});
  Grid logits(1, kVocab);
  logits.at(0, 7) = 3;
  logits.at(0, 9) = 2;
  Proposal* proposal = device().put(std::vector<Proposal>(1));
  SampledToken* token = device().put(std::vector<SampledToken>(1));
  device()->record_history(batch, state);
  device()->propose(batch, state, device().put(logits, DType::kFloat32), 0,
                    device().blank(1, kVocab, DType::kFloat32), proposal);
  device()->decide(batch, state, proposal, nullptr, 1, token);
  EXPECT_EQ(device().get(token, 1)[0].id, 9);
}

}  // namespace
}  // namespace tandem::test
