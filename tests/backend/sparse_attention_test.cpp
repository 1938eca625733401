// DeepSeek-V3.2's indexer, and attention over its choice.

#include <cmath>
#include <numeric>

#include "tests/backend/attention_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

struct SparseCase {
  int32_t index_heads, index_dim, top, context;
  int32_t rows = 19;
  bool float8 = false;
  bool close = false;  // whether scores are as close as they can be
};

/// Index keys that a LayerNorm with no epsilon leaves as they are: as many 1s as -1s. With small
/// whole queries and weights the scores are exact, and many tie.
Grid balanced_keys(std::mt19937& random, int64_t rows, int64_t cols) {
  Grid keys(rows, cols, 1);
  for (auto row = keys.values.begin(); row != keys.values.end(); row += cols) {
    std::fill_n(row, cols / 2, -1);
    std::shuffle(row, row + cols, random);
  }
  return keys;
}

Grid layer_norm(Grid x, const Grid& gain, const Grid& bias, double epsilon) {
  for (auto row = x.values.begin(); row != x.values.end(); row += x.cols) {
    const double mean = std::accumulate(row, row + x.cols, 0.0) / x.cols;
    std::for_each(row, row + x.cols, [&](double& value) { value -= mean; });
    const double variance = std::inner_product(row, row + x.cols, row, 0.0) / x.cols;
    for (int64_t i = 0; i < x.cols; ++i) {
      row[i] = row[i] / std::sqrt(variance + epsilon) * gain.values[i] + bias.values[i];
    }
  }
  return x;
}

Grid small_integers(std::mt19937& random, int64_t rows, int64_t cols) {
  Grid grid(rows, cols);
  for (double& value : grid.values) value = static_cast<int>(random() % 5) - 2;
  return grid;
}

/// For keys whose first value is 1 and whose others are ±0.5. Each later head adds 0 or 1 to a
/// score, and in odd rows the first adds 2^23, above which those are neighbouring floats.
void make_scores_close(Grid& queries, Grid& weights, int64_t dim) {
  queries = Grid(queries.rows, queries.cols);
  weights = Grid(weights.rows, weights.cols, 1);
  for (int64_t row = 0; row < queries.rows; ++row) {
    queries.at(row, 0) = 256;
    weights.at(row, 0) = row % 2 == 1 ? 32768 : 0;
    for (int64_t head = 1; head < weights.cols; ++head) {
      queries.paste(row, head * dim + 2 * head, Grid(1, 2, 1));
    }
  }
}

std::vector<int64_t> chosen_tokens(const Grid& queries, const Grid& weights, const Grid& keys,
                                   int64_t top) {
  std::vector<double> scores(keys.rows);
  for (int64_t token = 0; token < keys.rows; ++token) {
    for (int64_t head = 0; head < weights.cols; ++head) {
      double product = 0;
      for (int64_t i = 0; i < keys.cols; ++i)
        product += queries.values[head * keys.cols + i] * keys.at(token, i);
      scores[token] += weights.values[head] * std::max(product, 0.0);
    }
  }
  std::vector<int64_t> tokens(keys.rows);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::stable_sort(tokens, std::greater(), [&](int64_t token) { return scores[token]; });
  tokens.resize(std::min(top, keys.rows));
  return tokens;
}

/// With queries of zero, attention gives the mean of the chosen latents.
TEST_P(Ops, AttendsToTheTokensThatTheIndexerChooses) {
  constexpr int32_t kLatent = 64;
  constexpr int32_t kRotary = 32;
  constexpr int32_t kHeads = 3;
  for (const auto [heads, dim, top, context, rows, float8, close] :
       {SparseCase{64, 128, 21, 30},
        {3, 48, 100, 700},
        {3, 48, 21, 70, 19, true},
        {9, 48, 21, 135, 135, false, true},
        {9, 48, 60, 70, 70, false, true},
        {9, 48, 64, 65, 2, false, true},
        {9, 48, 21, 35, 2, false, true}}) {  // a full row of scores, and another after it
    // The long `index_context` makes a GPU take the rows in several slabs.
    Device& on = renew_device({.rows = context,
                               .head_dim = kLatent + kRotary,
                               .vocab_size = 1,
                               .query_heads = kHeads,
                               .latent_dim = kLatent,
                               .index_dim = dim,
                               .index_top = top,
                               .index_context = close ? context : 1 << 21});
    const DType type = activation();
    std::vector<int32_t> pages(ceil_div(context, kPageTokens));
    std::iota(pages.rbegin(), pages.rend(), 0);
    const DType held = float8 ? DType::kFloat8 : type;
    constexpr double kGain = 1.75;  // which FP8 holds exactly, as 448 / 256
    KvCache cache{nullptr, held, 1, kLatent + kRotary, kLatent};
    const float* zeros = on.put_floats(Grid(1, dim));
    const float* gains = on.put_floats(Grid(1, kLatent, kGain));
    Grid gain(1, dim, close ? 0.5 : kGain);
    Grid bias(1, dim);
    if (close) {
      gain.at(0, 0) = 0;
      bias.at(0, 0) = 1;
    }
    Indexer indexer{{nullptr, held, 1, dim, dim},
                    heads,
                    top,
                    on.put_floats(gain),
                    on.put_floats(bias),
                    0,
                    kRotary,
                    zeros,
                    1};
    on.place_pages(cache, std::ssize(pages));
    on.place_pages(indexer.keys, std::ssize(pages));

    const Grid keys = balanced_keys(random_, context, dim);
    const Grid latents = balanced_keys(random_, context, kLatent);
    Grid stored(context, cache.head_dim);
    stored.paste(0, 0, latents);
    const Batch all = on.batch({{.tokens = std::vector<int32_t>(context), .pages = pages}});
    on->rotate_and_store_latent(all, on.put(Grid(context, kRotary), type), 1, on.put(stored, type),
                                {zeros, 1, false, gains, 0}, cache);
    on->rotate_and_store_index(all, on.put(Grid(context, int64_t{heads} * dim), type),
                               on.put(keys, type), indexer);
    const Grid normed = layer_norm(keys, gain, bias, 0);

    Grid queries = small_integers(random_, rows, int64_t{heads} * dim);
    Grid weights = small_integers(random_, rows, heads);
    if (close) make_scores_close(queries, weights, dim);
    Bounded expected{Grid(rows, int64_t{kHeads} * kLatent),
                     Grid(rows, int64_t{kHeads} * kLatent, 1e-6)};
    for (int64_t row = 0; row < rows; ++row) {
      const std::vector<int64_t> chosen =
          chosen_tokens(queries.slice_rows({row, row + 1}), weights.slice_rows({row, row + 1}),
                        normed.slice_rows({0, row == 0 ? context : context - rows + row}), top);
      for (int64_t col = 0; col < expected.value.cols; ++col) {
        for (const int64_t token : chosen)
          expected.value.at(row, col) += kGain * latents.at(token, col % kLatent) / chosen.size();
      }
    }
    // As two sequences, of which the first is the last token.
    const Batch batch = on.batch(
        {{.start = context - 1, .tokens = {0}, .pages = pages},
         {.start = context - rows, .tokens = std::vector<int32_t>(rows - 1), .pages = pages}});
    for (const int margin : kMargins) {
      const TensorView out = on.blank(rows, expected.value.cols, type, margin);
      on->attend_sparse(batch, {on.put(queries, type, margin), on.put(weights, type, margin)},
                        indexer, on.put(Grid(rows, out.cols), type, margin),
                        on.put(Grid(rows, int64_t{kHeads} * kRotary), type, margin), cache, 1, out);
      EXPECT_TRUE(within(on.get(out), stored_as(type, expected))) << context;
    }
  }
}

TEST_P(Ops, NormalisesAndTurnsTheIndexersKeysAndQueries) {
  constexpr int32_t kDim = 96;
  constexpr int32_t kShown = 64;
  constexpr int32_t kTurned = 32;
  constexpr int32_t kHeads = 9;
  constexpr int32_t kRows = 7;
  constexpr float kEpsilon = 0.1F;
  constexpr float kAmplitude = 1.14F;
  Device& on = renew_device({.rows = kRows + 1,
                             .head_dim = kDim,
                             .vocab_size = 1,
                             .query_heads = 1,
                             .latent_dim = kShown,
                             .index_dim = kDim});
  const DType type = activation();
  const Grid gain = random(1, kDim, DType::kFloat32);
  const Grid bias = random(1, kDim, DType::kFloat32);
  const Grid frequencies = rotary_frequencies(kTurned);
  Indexer indexer{{nullptr, type, 1, kDim, kDim},
                  kHeads,
                  1,
                  on.put_floats(gain),
                  on.put_floats(bias),
                  kEpsilon,
                  kTurned,
                  on.put_floats(frequencies),
                  kAmplitude};
  std::vector<Chunk> chunks{
      {.tokens = std::vector<int32_t>(kRows), .pages = {on.place_pages(indexer.keys, 1)}}};
  if (on->info().graphs) chunks.push_back({.slot = -1, .tokens = {0}});
  const Batch batch = on.batch(chunks);
  const Grid queries = random(batch.row_count, int64_t{kHeads} * kDim, type);
  Grid keys = random(batch.row_count, kDim, type);
  for (double& value : keys.values) value += 2;
  keys = rounded_to(type, keys);
  const TensorView view = on.put(queries, type);
  on->rotate_and_store_index(batch, view, on.put(keys, type), indexer);

  const auto turned = [&](const Bounded& heads) {
    return stored_as(type, reference::rotate_first(heads, kDim, 0, frequencies, kAmplitude));
  };
  const Grid after = on.get(view);
  const Range own{0, kRows};
  const Range padding{kRows, batch.row_count};
  EXPECT_TRUE(within(after.slice_rows(own), turned(exactly(queries.slice_rows(own)))));
  EXPECT_TRUE(identical(after.slice_rows(padding), queries.slice_rows(padding)));

  // Read as a latent cache by queries of zero, it gives the mean of the keys so far.
  const Bounded normed{layer_norm(keys.slice_rows(own), gain, bias, kEpsilon),
                       Grid(kRows, kDim, 0x1p-17)};
  const Bounded stored = turned(normed).slice_cols({0, kShown});
  Bounded means = exactly(Grid(batch.row_count, kShown));
  for (int64_t i = 0; i < int64_t{kRows} * kShown; ++i) {
    const int64_t count = i / kShown + 1;
    for (int64_t earlier = i; earlier >= 0; earlier -= kShown) {
      means.value.values[i] += stored.value.values[earlier] / count;
      means.error.values[i] += stored.error.values[earlier] / count;
    }
  }
  const TensorView out = on.blank(batch.row_count, kShown, type);
  on->attend_absorbed(batch, on.put(Grid(out.rows, kShown), type),
                      on.put(Grid(out.rows, kDim - kShown), type),
                      {indexer.keys.data, type, 1, kDim, kShown}, 1, out);
  EXPECT_TRUE(within(on.get(out), stored_as(type, means)));
}

}  // namespace
}  // namespace tandem::test
