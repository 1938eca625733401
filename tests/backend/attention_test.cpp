#include <cmath>

#include "tests/backend/attention_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

std::vector<int> head_sizes(bool on_cpu) {
  return on_cpu ? std::vector{16, 32, 64, 80, 128} : std::vector{32, 64, 96, 128, 160, 256};
}

int64_t qkv_cols(const AttentionShape& shape) { return shape.query_cols() + 2 * shape.kv_cols(); }

TEST_P(Ops, AttendsAtEveryHeadSize) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    for (const int head_dim : head_sizes(on_cpu())) {
      const AttentionShape shape{head_dim, {0, 2, 3}, storage};
      AttentionLayer layer(device(), shape, {random(37, qkv_cols(shape), activation())});
      EXPECT_TRUE(layer.step_matches({{0, {0, 37}}})) << describe(shape);
    }
  }
}

TEST_P(Ops, AttendsWithAnyGrouping) {
  const std::vector<std::vector<int32_t>> groupings{{0, 1},        {0, 1, 2, 3}, {0, 7}, {0, 7, 10},
                                                    {0, 1, 8, 10}, {0, 4, 8},    {0, 17}};
  for (const AttentionStorage storage : attention_storages(activation())) {
    for (const std::vector<int32_t>& first_query : groupings) {
      const AttentionShape shape{64, first_query, storage};
      AttentionLayer layer(device(), shape, {random(19, qkv_cols(shape), activation())});
      EXPECT_TRUE(layer.step_matches({{0, {0, 18}}})) << describe(shape);
      EXPECT_TRUE(layer.step_matches({{0, {18, 19}}})) << describe(shape);
    }
  }
}

TEST_P(Ops, MixesChunkedPrefillWithDecode) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    const AttentionShape shape{64, {0, 3, 4}, storage};
    SCOPED_TRACE(describe(shape));
    std::vector<Grid> sequences;
    for (const int length : {140, 18, 34, 2}) {
      sequences.push_back(random(length, qkv_cols(shape), activation()));
    }
    AttentionLayer layer(device(), shape, sequences);
    EXPECT_TRUE(layer.step_matches({{1, {0, 15}}, {0, {0, 7}}, {2, {0, 31}}}));
    EXPECT_TRUE(layer.step_matches({{2, {31, 32}}, {0, {7, 138}}, {1, {15, 16}}, {3, {0, 1}}}));
    EXPECT_TRUE(layer.step_matches({{0, {138, 139}}, {1, {16, 17}}, {2, {32, 34}}, {3, {1, 2}}}));
  }
}

TEST_P(Ops, AttendsOverALongContext) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    const AttentionShape shape{128, {0, 2}, storage};
    SCOPED_TRACE(describe(shape));
    // Scores of spread 4 keep moving the running maximum, and leave several tokens in play.
    AttentionLayer layer(device(), shape, {random(611, qkv_cols(shape), activation(), 2)});
    for (const Range positions : {Range{0, 255}, {255, 258}, {258, 610}, {610, 611}}) {
      EXPECT_TRUE(layer.step_matches({{0, positions}}));
    }
  }
}

TEST_P(Ops, KeepsScoresPastTheRangeOfFloat16) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    const AttentionShape shape{64, {0, 1}, storage};
    if (on_cpu() && storage.kv_type != DType::kFloat16) continue;
    // Token t scores 131072 + 32 t, so each row must pick out its own value.
    Grid qkv = random(40, qkv_cols(shape), on_cpu() ? DType::kFloat16 : activation());
    qkv.paste(0, 0, Grid(qkv.rows, 128, 128));
    for (int token = 0; token < qkv.rows; ++token) qkv.at(token, 64) += 2 * token;
    AttentionLayer layer(device(), shape, {qkv});
    Bounded own_values = exactly(qkv.slice_cols({128, 192}));
    own_values.error = Grid(qkv.rows, 64, 10 * std::exp(-32.0));  // the pull of the token before
    EXPECT_TRUE(within(layer.step({{0, {0, 40}}})[0].out, stored_as(activation(), own_values)))
        << describe(shape);
  }
}

TEST_P(Ops, PassesOnANaNKey) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    const AttentionShape shape{64, {0, 1}, storage};
    Grid qkv = random(40, qkv_cols(shape), activation());
    qkv.at(5, 70) = NAN;
    const Grid out = AttentionLayer(device(), shape, {qkv}).step({{0, {0, 40}}})[0].out;
    for (int row = 0; row < out.rows; ++row) EXPECT_EQ(std::isnan(out.at(row, 0)), row >= 5) << row;
  }
}

TEST_P(Ops, TurnsQueriesAndKeys) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    for (const int head_dim : head_sizes(on_cpu())) {
      for (const bool normed : {false, true}) {
        const AttentionShape shape{head_dim, {0, 2, 3}, storage};
        Turning turning{rotary_frequencies(head_dim)};
        if (normed) {
          turning.amplitude = 1.14F;
          turning.query_norm = random(1, head_dim, DType::kFloat32);
          turning.key_norm = random(1, head_dim, DType::kFloat32);
        }
        AttentionLayer layer(device(), shape,
                             {random(18, qkv_cols(shape), activation(), normed ? 0.2 : 1)},
                             turning);
        EXPECT_TRUE(layer.step_matches({{0, {0, 7}}})) << describe(shape) << ", normed " << normed;
        EXPECT_TRUE(layer.step_matches({{0, {7, 18}}})) << describe(shape) << ", normed " << normed;
      }
    }
  }
}

TEST_P(Ops, TurnsOnlyTheFirstPartOfAHead) {
  for (const AttentionStorage storage : attention_storages(activation())) {
    const AttentionShape shape{256, {0, 2}, storage};
    const Turning turning{rotary_frequencies(64), 1.14F, random(1, 256, DType::kFloat32),
                          random(1, 256, DType::kFloat32)};
    AttentionLayer layer(device(), shape, {random(7, qkv_cols(shape), activation())}, turning);
    EXPECT_TRUE(layer.step_matches({{0, {0, 7}}})) << describe(shape);
  }
}

TEST_P(Ops, TurnsAccuratelyAtDistantPositions) {
  constexpr int kStart = 131'060;
  KvCache cache{
      .type = attention_storages(activation()).back().kv_type, .kv_heads = 1, .head_dim = 128};
  cache.data = device().poisoned(cache.page_bytes());
  const Grid input = random(7, 3 * 128, activation());
  const Grid frequencies = rotary_frequencies(128);
  const TensorView qkv = device().put(input, activation());
  const Batch batch = device().batch({{.start = kStart,
                                       .tokens = std::vector<int32_t>(input.rows),
                                       .pages = std::vector<int32_t>(kStart / kPageTokens + 1)}});
  device()->rotate_and_store(batch, qkv, {device().put_floats(frequencies), 1}, cache);
  const Bounded expected =
      reference::rotate(exactly(input.slice_cols({0, 128})), kStart, frequencies, 1);
  EXPECT_TRUE(within(device().get(qkv.slice_cols({0, 128})), stored_as(activation(), expected)));
}

TEST_P(Ops, RunsOnARankWithNoHeads) {
  const AttentionShape shape{64, {0}, attention_storages(activation()).back()};
  AttentionLayer layer(device(), shape, {Grid(7, 0)});
  EXPECT_TRUE(identical(layer.step({{0, {0, 7}}})[0].out, Grid(7, 0)));
}

}  // namespace
}  // namespace tandem::test
