// DeepSeek-V3.2's indexer, and attention over its choice.

#include <cmath>
#include <numeric>

#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

struct SparseCase {
  int32_t index_heads, index_dim, top, context;
  bool float8 = false;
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

Grid small_integers(std::mt19937& random, int64_t rows, int64_t cols) {
  Grid grid(rows, cols);
  for (double& value : grid.values) value = static_cast<int>(random() % 5) - 2;
  return grid;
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
  constexpr int32_t kRows = 19;
  for (const auto [heads, dim, top, context, float8] :
       {SparseCase{64, 128, 21, 30}, {3, 48, 100, 700}, {3, 48, 21, 70, true}}) {
    // The long `index_context` makes a GPU take the rows in several slabs.
    Device& on = renew_device({.rows = context,
                               .head_dim = kLatent + kRotary,
                               .vocab_size = 1,
                               .query_heads = kHeads,
                               .latent_dim = kLatent,
                               .index_dim = dim,
                               .index_top = top,
                               .index_context = 1 << 21});
    const DType type = activation();
    std::vector<int32_t> pages(ceil_div(context, kPageTokens));
    std::iota(pages.rbegin(), pages.rend(), 0);
    const DType held = float8 ? DType::kFloat8 : type;
    constexpr double kGain = 1.75;  // which FP8 holds exactly, as 448 / 256
    KvCache cache{nullptr, held, 1, kLatent + kRotary, kLatent};
    const float* zeros = on.put_floats(Grid(1, dim));
    const float* gains = on.put_floats(Grid(1, std::max(dim, kLatent), kGain));
    Indexer indexer{{nullptr, held, 1, dim, dim}, heads, top, gains, zeros, 0, kRotary, zeros, 1};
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

    const Grid queries = small_integers(random_, kRows, int64_t{heads} * dim);
    const Grid weights = small_integers(random_, kRows, heads);
    Bounded expected{Grid(kRows, int64_t{kHeads} * kLatent),
                     Grid(kRows, int64_t{kHeads} * kLatent, 1e-6)};
    for (int64_t row = 0; row < kRows; ++row) {
      const std::vector<int64_t> chosen =
          chosen_tokens(queries.slice_rows({row, row + 1}), weights.slice_rows({row, row + 1}),
                        keys.slice_rows({0, context - kRows + row + 1}), top);
      for (int64_t col = 0; col < expected.value.cols; ++col) {
        for (const int64_t token : chosen)
          expected.value.at(row, col) += kGain * latents.at(token, col % kLatent) / chosen.size();
      }
    }
    for (const int margin : kMargins) {
      const TensorView out = on.blank(kRows, expected.value.cols, type, margin);
      on->attend_sparse(
          on.batch(
              {{.start = context - kRows, .tokens = std::vector<int32_t>(kRows), .pages = pages}}),
          {on.put(queries, type, margin), on.put(weights, type, margin)}, indexer,
          on.put(Grid(kRows, out.cols), type, margin),
          on.put(Grid(kRows, int64_t{kHeads} * kRotary), type, margin), cache, 1, out);
      EXPECT_TRUE(within(on.get(out), stored_as(type, expected))) << context;
    }
  }
}

}  // namespace
}  // namespace tandem::test
