// The ops of MLA.

#include "tests/backend/latent_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

using Op = MlaLayer::Op;

constexpr MlaLayer::Part kPadding = AttentionLayer::kPadding;

MlaShape narrow(int32_t heads, AttentionStorage storage) {
  return {heads, 64, 32, 32, 48, storage};
}

MlaShape published(int32_t heads, AttentionStorage storage) {
  return {heads, 512, 64, 128, 128, storage};
}

TEST_P(Ops, NormalisesInPlace) {
  constexpr float kEpsilon = 0.1F;
  for (const int margin : kMargins) {
    for (const auto& [rows, cols] : {std::pair{1, 1536}, {7, 33}, {35, 64}, {2, 2501}, {0, 40}}) {
      const Grid x = random(rows, cols, activation());
      const Grid weight = random(1, cols, DType::kFloat32);
      const TensorView view = device().put(x, activation(), margin);
      device()->norm(view, device().put_floats(weight), kEpsilon);
      EXPECT_TRUE(within(device().get(view),
                         stored_as(activation(), reference::rms_norm(x, weight, kEpsilon))));
    }
  }
}

TEST_P(Ops, NormalisesBeforeALinear) {
  constexpr float kEpsilon = 0.1F;
  for (const WeightFormat format : {WeightFormat(DType::kBFloat16), {DType::kFloat8, 128, 128}}) {
    for (const auto& [rows, cols] : {std::pair{1, 1536}, {8, 48}, {11, 272}, {33, 64}, {1, 2064}}) {
      const Stack stack = random_stack(random_, {40, cols, format}, 8.0 / cols);
      Device& on = renew_device(limits_for(rows, {stack.format}));
      const Grid x = random(rows, cols, activation(), 0.4);
      const Grid gain = random(1, cols, DType::kFloat32);
      const TensorView out = on.blank(rows, 40, activation(), kAligned);
      on->normed_linear(on.put(x, activation(), kAligned), on.put_floats(gain), kEpsilon,
                        on.matrix(stack), out);
      const Bounded normed = stored_as(activation(), reference::rms_norm(x, gain, kEpsilon));
      EXPECT_TRUE(
          within(on.get(out), stored_as(activation(), reference::linear(normed, stack.values))))
          << rows << " rows; " << describe(stack.format);
    }
  }
}

TEST_P(Ops, MultipliesEachHeadByItsWeight) {
  struct Case {
    int64_t rows, unread;
    MatrixFormat format;
  };
  for (const Case& each : {Case{1, 64, {512, 128, DType::kBFloat16, 3}},
                           {2, 0, {128, 512, DType::kBFloat16, 1}},
                           {8, 32, {64, 32, DType::kFloat16, 16}},
                           {9, 0, {48, 64, DType::kBFloat16, 20}},
                           {70, 32, {64, 32, DType::kFloat32, 3}},
                           {3, 5, {37, 21, DType::kBFloat16, 3}},
                           {19, 0, {21, 37, DType::kFloat16, 2}},
                           {3, 32, {64, 32, DType::kBFloat16, 0}},
                           {0, 32, {64, 32, DType::kBFloat16, 3}}}) {
    const Stack stack = random_stack(random_, each.format);
    for (const int margin : kMargins) {
      EXPECT_TRUE(per_head_linear_matches(stack, each.rows, each.unread, margin));
    }
  }
}

TEST_P(Ops, AttendsAtEveryLatentSize) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    std::vector<std::pair<int, int>> sizes{{64, 32}, {64, 64}, {128, 32}, {128, 64}, {512, 64}};
    if (on_cpu()) sizes.insert(sizes.end(), {{24, 6}, {40, 18}});
    for (const auto& [latent, rotary] : sizes) {
      const MlaShape shape{3, latent, rotary, 16, 16, storage};
      MlaLayer layer(renew_device(shape.limits(18)), shape, {19}, random_);
      EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {0, 18}}}));
      EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {18, 19}}}));
    }
  }
}

TEST_P(Ops, AttendsOverLatentsWithAnyHeadCount) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    for (const int heads : {0, 1, 3, 16, 20, 37}) {
      const MlaShape shape = narrow(heads, storage);
      MlaLayer layer(renew_device(shape.limits(15)), shape, {20}, random_);
      layer.step(Op::kNone, {{0, {0, 15}}});
      EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {15, 18}}}));
      EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {18, 19}}}));
      EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {19, 20}}}));
    }
  }
}

TEST_P(Ops, MixesLatentPrefillWithDecode) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    for (const Op op : {Op::kAttendAbsorbed, Op::kAttendLatent}) {
      const MlaShape shape = narrow(3, storage);
      MlaLayer layer(renew_device(shape.limits(66)), shape, {72, 18, 34, 2}, random_);
      EXPECT_TRUE(layer.step_matches(op, {{1, {0, 15}}, {0, {0, 7}}, {2, {0, 31}}}));
      EXPECT_TRUE(
          layer.step_matches(op, {{2, {31, 32}}, {0, {7, 70}}, {1, {15, 16}}, {3, {0, 1}}}));
      EXPECT_TRUE(
          layer.step_matches(op, {{0, {70, 71}}, {1, {16, 17}}, {2, {32, 34}}, {3, {1, 2}}}));
    }
  }
}

TEST_P(Ops, AttendsOverALongLatentContext) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    const MlaShape shape = narrow(3, storage);
    MlaLayer layer(renew_device(shape.limits(606)), shape, {611, 3}, random_);
    layer.step(Op::kNone, {{0, {0, 606}}});
    EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {606, 609}}}));
    EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {609, 610}}}));
    EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{1, {0, 1}}, {0, {610, 611}}}));
  }
}

TEST_P(Ops, AttendsFromChunksLongEnoughToExpand) {
  const std::vector<AttentionStorage> storages = attention_storages(activation());
  std::vector<MlaShape> shapes{narrow(1, storages.back())};
  if (on_cpu()) {
    shapes.insert(shapes.end(), {{17, 8, 2, 5, 4, storages[0], DType::kBFloat16},
                                 {2, 40, 6, 37, 21, storages[1], DType::kFloat8, 16, 4},
                                 {1, 16, 2, 128, 128, storages[0], DType::kFloat32},
                                 {1, 16, 2, 130, 8, storages[0], DType::kFloat16}});
  }
  for (const MlaShape& shape : shapes) {
    MlaLayer layer(renew_device(shape.limits(394)), shape, {400, 2, 200}, random_);
    EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {0, 201}}}));
    EXPECT_TRUE(
        layer.step_matches(Op::kAttendLatent, {{2, {0, 193}}, {1, {0, 2}}, {0, {201, 400}}}));
  }
}

// On a GPU, 190 rows make windows of 760 tokens.
TEST_P(Ops, ExpandsLongChunksInWindowsBesideShortOnes) {
  if (GetParam().name == "plain") GTEST_SKIP() << "the plain kernels have only the absorbed form";
  const MlaShape shape = published(2, attention_storages(activation()).back());
  MlaLayer layer(renew_device(shape.limits(190)), shape, {821, 12, 90}, random_);
  layer.expect_expansion();
  for (int first = 0; first < 650; first += 130) layer.step(Op::kNone, {{0, {first, first + 130}}});
  layer.step(Op::kNone, {{2, {0, 89}}});
  EXPECT_TRUE(
      layer.step_matches(Op::kAttendLatent, {{1, {0, 12}}, {0, {650, 821}}, {2, {89, 90}}}));
}

/// Even the emulator's few SMs then split each window. The second leaves one split no token.
TEST_P(Ops, ExpandsALoneHeadInSplitWindows) {
  if (GetParam().name == "plain") GTEST_SKIP() << "the plain kernels have only the absorbed form";
  const MlaShape shape = published(1, attention_storages(activation()).back());
  MlaLayer layer(renew_device(shape.limits(171)), shape, {684 + 21}, random_);
  layer.expect_expansion();
  for (int first = 0; first < 534; first += 89) layer.step(Op::kNone, {{0, {first, first + 89}}});
  EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {534, 705}}}));
}

TEST_P(Ops, LeavesAChunkOneRowTooShortToExpandInTheAbsorbedForm) {
  if (GetParam().name == "plain") GTEST_SKIP() << "the plain kernels have only the absorbed form";
  const MlaShape shape = published(1, attention_storages(activation()).back());
  MlaLayer layer(renew_device(shape.limits(341)), shape, {170, 201}, random_);
  layer.expect_expansion();
  layer.step(Op::kNone, {{1, {0, 30}}});
  EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {0, 170}}, {1, {30, 201}}}));
}

TEST_P(Ops, TurnsOnceWhenSeveralWarpsAbsorbAQuery) {
  const MlaShape shape{1, 64, 32, 1024, 16, attention_storages(activation()).back()};
  MlaLayer layer(renew_device(shape.limits(3)), shape, {3}, random_);
  layer.turn(true);
  EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {0, 3}}}));
}

TEST_P(Ops, ExpandsFp8WeightsOverAnFp8Cache) {
  const MlaShape shape{1, 512, 64, 128, 128, {DType::kFloat8, true}, DType::kFloat8, 128, 128};
  MlaLayer layer(renew_device(shape.limits(193)), shape, {193}, random_);
  layer.expect_expansion();
  EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {0, 193}}}));
}

TEST_P(Ops, AttendsAtThePublishedLatentShape) {
  const MlaShape shape = published(16, attention_storages(activation()).back());
  MlaLayer layer(renew_device(shape.limits(66)), shape, {71}, random_);
  layer.step(Op::kNone, {{0, {0, 66}}});
  EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {66, 69}}}));
  EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {69, 70}}}));
  EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {70, 71}}}));
}

TEST_P(Ops, TurnsAndNormalisesLatents) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    for (const bool neighbours : {true, false}) {
      for (const MlaShape& shape : {narrow(3, storage), published(1, storage)}) {
        MlaLayer layer(renew_device(shape.limits(11)), shape, {27}, random_);
        layer.turn(neighbours);
        EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {0, 7}}})) << neighbours;
        EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {7, 18}}})) << neighbours;
        EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {18, 27}}})) << neighbours;
      }
    }
  }
}

TEST_P(Ops, LatentPaddingStoresNothingAndGetsZeros) {
  if (!device()->info().graphs) GTEST_SKIP() << "only a backend with graphs is given padding";
  for (const AttentionStorage storage : attention_storages(activation())) {
    const MlaShape shape = narrow(3, storage);
    MlaLayer layer(renew_device(shape.limits(4)), shape, {3, 3}, random_);
    for (int64_t position = 0; position < 3; ++position) {
      const Range next{position, position + 1};
      EXPECT_TRUE(layer.step_matches(position < 2 ? Op::kAttendAbsorbed : Op::kAttendLatent,
                                     {{0, next}, {1, next}, kPadding, kPadding}));
    }
  }
}

}  // namespace
}  // namespace tandem::test
