// Attention over an FP8 cache.

#include <cmath>

#include "tests/backend/latent_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

TEST_P(Ops, AttendsOverAnFp8CacheWithAScaleForEachTokenAndHead) {
  for (const bool aligned : {false, true}) {
    for (const int dim : {32, 64, 128, 256}) {
      const AttentionShape shape{dim, {0, 2, 3}, {DType::kFloat8, aligned}};
      std::vector<Grid> sequences;
      for (const int length : {83, 18}) {
        sequences.push_back(
            float8_grid(random_, length, shape.query_cols() + 2 * shape.kv_cols(), dim));
      }
      AttentionLayer layer(device(), shape, sequences);
      layer.store({{0, {0, 60}}});
      EXPECT_TRUE(layer.step_matches({{0, {60, 79}}, {1, {0, 17}}})) << describe(shape);
      EXPECT_TRUE(layer.step_matches({{0, {79, 83}}, {1, {17, 18}}})) << describe(shape);
    }
  }
}

TEST_P(Ops, AttendsOverAnFp8LatentCache) {
  using Op = MlaLayer::Op;
  for (const bool aligned : {false, true}) {
    for (const auto& [latent, rotary] : {std::pair{64, 32}, {128, 64}, {512, 64}}) {
      const MlaShape shape{3, latent, rotary, 16, 16, {DType::kFloat8, aligned}};
      MlaLayer layer(renew_device(shape.limits(70)), shape, {84, 3}, random_);
      layer.step(Op::kNone, {{0, {0, 70}}});
      EXPECT_TRUE(layer.step_matches(Op::kAttendAbsorbed, {{0, {70, 83}}, {1, {0, 2}}}));
      EXPECT_TRUE(layer.step_matches(Op::kAttendLatent, {{0, {83, 84}}, {1, {2, 3}}}));
    }
  }
}

// A lone token's attention is its value.
TEST_P(Ops, AnFp8CacheRoundsToThreeBitsAtAnyMagnitude) {
  constexpr int kDim = 64;
  for (const double spread : {3e-4, 1.0, 9e3}) {
    const Grid qkv = random(1, 3 * kDim, activation(), spread);
    Bounded values = exactly(qkv.slice_cols({2 * kDim, qkv.cols}));
    for (int col = 0; col < kDim; ++col) {
      // The second term is of the subnormal codes.
      values.error.at(0, col) = std::max(0x1p-4 * std::abs(values.value.at(0, col)), 3e-4 * spread);
    }
    for (const bool aligned : {false, true}) {
      AttentionLayer layer(device(), {kDim, {0, 1}, {DType::kFloat8, aligned}}, {qkv});
      const Grid out = layer.step({{0, {0, 1}}})[0].out;
      EXPECT_TRUE(within(out, stored_as(activation(), values))) << spread;
      EXPECT_FALSE(identical(out, values.value));
    }
  }
}

TEST_P(Ops, AnFp8CachePassesOnWhatIsNotFinite) {
  // Column 70 is of the key, and 130 of the value.
  for (const auto& [col, bad] : {std::pair{70, NAN}, {130, NAN}, {130, INFINITY}}) {
    Grid qkv = random(2, 192, activation());
    qkv.at(0, col) = bad;
    AttentionLayer layer(device(), {64, {0, 1}, {DType::kFloat8, true}}, {qkv});
    EXPECT_FALSE(std::isfinite(layer.step({{0, {0, 2}}})[0].out.at(1, 2))) << bad << " at " << col;
  }
}

}  // namespace
}  // namespace tandem::test
