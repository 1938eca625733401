#include "backend/cpu/expanded_mla.hpp"

#include <algorithm>
#include <numeric>

#include "backend/cpu/cpu_matrix.hpp"

namespace tandem {
namespace {

/// At DeepSeek's sizes the two forms take the same time for about 140 rows after a long context.
constexpr int64_t kFewestRows = 160;
/// The longest plain part of a key, and the longest value, that there is room for.
constexpr int64_t kWidestHead = 128;
constexpr int64_t kHeadsAtOnce = 16;
/// One head's keys and values for so many tokens stay in the L2 cache.
constexpr int64_t kWindowTokens = 3 * cpu::kChunkTokens;
/// Of one task that expands.
constexpr int64_t kPieceTokens = 6 * kPageTokens;

int32_t rotary_of(const KvCache& cache) { return cache.head_dim - cache.latent_dim; }

/// Writes each row of `part` into its token's key, from element `first` on.
void store_keys(TensorView part, int64_t first_token, int64_t first, const cpu::HeadPages& head) {
  for (int64_t row = 0; row < part.rows; ++row) {
    const int64_t token = first_token + row;
    const float* from = part.row<float>(row);
    float* to = head.keys<float>(token / kPageTokens) + first * kPageTokens + token % kPageTokens;
    for (int64_t i = 0; i < part.cols; ++i) to[i * kPageTokens] = from[i];
  }
}

}  // namespace

ExpandedMla::ExpandedMla(const OpLimits& limits, Arena& arena) {
  if (limits.latent_dim == 0 || limits.rows < kFewestRows) return;
  const int64_t heads = std::min(limits.query_heads, kHeadsAtOnce);
  const int64_t rotary = limits.head_dim - limits.latent_dim;
  latents_ = arena.take(DType::kFloat32, kWindowTokens, limits.head_dim);
  key_weights_ = arena.take(DType::kFloat32, heads, kWidestHead * limits.latent_dim);
  keys_ = arena.take(DType::kFloat32, heads, kWindowTokens * (kWidestHead + rotary));
  values_ = arena.take(DType::kFloat32, heads, kWindowTokens * kWidestHead);
  softmax_ = arena.take<cpu::Softmax>(heads * limits.rows);
}

bool ExpandedMla::suits(int64_t rows, const MlaWeights& weights) {
  return rows >= kFewestRows && std::max(weights.keys.cols, weights.values.rows) <= kWidestHead;
}

cpu::PackedMatrix ExpandedMla::key_weight(const Chunk& chunk, int64_t slot) const {
  const cpu::PackedMatrix absorbing = packed(chunk.weights.keys);
  return {key_weights_.row(slot), DType::kFloat32, absorbing.cols, absorbing.rows,
          absorbing.block_rows};
}

cpu::HeadPages ExpandedMla::expanded(const Chunk& chunk, int64_t slot) const {
  const auto key_dim = static_cast<int32_t>(chunk.weights.keys.cols + rotary_of(chunk.cache));
  const auto value_dim = static_cast<int32_t>(chunk.weights.values.rows);
  return {.type = DType::kFloat32,
          .latent = false,
          .key_dim = key_dim,
          .value_dim = value_dim,
          .first_keys = keys_.row(slot),
          .first_values = values_.row(slot),
          .key_step = sizeof(float) * kPageTokens * key_dim,
          .value_step = sizeof(float) * kPageTokens * value_dim};
}

void ExpandedMla::run(Workers& workers, const Chunk& chunk) const {
  const int64_t context = chunk.start + chunk.out.rows;
  for (int64_t first = 0; first < chunk.weights.keys.count; first += kHeadsAtOnce) {
    const Range heads{first, std::min(first + kHeadsAtOnce, chunk.weights.keys.count)};
    workers.run(heads.size(), [&](int64_t slot, int) {
      cpu::transpose(packed(chunk.weights.keys, first + slot), key_weight(chunk, slot));
    });
    for (int64_t position = 0; position < context; position += kWindowTokens) {
      const Range window{position, std::min(position + kWindowTokens, context)};
      expand(workers, chunk, heads, window);
      attend(workers, chunk, heads, window);
    }
  }
}

void ExpandedMla::expand(Workers& workers, const Chunk& chunk, Range heads, Range window) const {
  const KvCache& cache = chunk.cache;
  const cpu::HeadPages cached = cpu::HeadPages::of(cache, 0);
  workers.for_rows(latents_.first_rows(window.size()), [&](int64_t token) {
    const int64_t position = window.begin + token;
    const int32_t page = chunk.pages[position / kPageTokens];
    float* to = latents_.row<float>(token);
    convert(cached.values(page, position % kPageTokens), cache.type, to, DType::kFloat32,
            cache.head_dim);
    if (cache.type != DType::kFloat8) return;
    const float latent = cached.scale(page, position % kPageTokens, 0);
    const float rotary = cached.scale(page, position % kPageTokens, 1);
    for (int i = 0; i < cache.head_dim; ++i) to[i] *= i < cache.latent_dim ? latent : rotary;
  });

  const int64_t pieces = ceil_div(window.size(), kPieceTokens);
  workers.run(heads.size() * pieces, [&](int64_t task, int) {
    const int64_t slot = task / pieces;
    const int64_t first = task % pieces * kPieceTokens;
    const TensorView tokens =
        latents_.slice_rows({first, std::min(first + kPieceTokens, window.size())});
    const auto project = [&](const cpu::PackedMatrix& weight, float* to) {
      const TensorView out = TensorView::dense(to, DType::kFloat32, tokens.rows, weight.rows);
      workers.kernels().multiply(tokens.slice_cols({0, cache.latent_dim}), weight,
                                 {0, weight.blocks()}, nullptr, out);
      return out;
    };
    const cpu::HeadPages head = expanded(chunk, slot);
    float plain[kPieceTokens * kWidestHead];
    store_keys(project(key_weight(chunk, slot), plain), first, 0, head);
    store_keys(tokens.slice_cols({cache.latent_dim, cache.head_dim}), first,
               chunk.weights.keys.cols, head);
    project(packed(chunk.weights.values, heads.begin + slot), head.values<float>(0, first));
  });
}

void ExpandedMla::attend(Workers& workers, const Chunk& chunk, Range heads, Range window) const {
  int32_t pages[kWindowTokens / kPageTokens];
  std::iota(std::begin(pages), std::end(pages), 0);
  const int64_t rows = chunk.out.rows;
  const int64_t tiles = ceil_div(rows, cpu::kMaxTileQueries);
  workers.run(heads.size() * tiles, [&](int64_t task, int) {
    const int64_t slot = task / tiles;
    const int64_t top = (tiles - 1 - task % tiles) * cpu::kMaxTileQueries;  // the longest first
    const cpu::HeadPages head = expanded(chunk, slot);
    cpu::Query tile[cpu::kMaxTileQueries];
    size_t count = 0;
    for (int64_t row = top; row < std::min(top + cpu::kMaxTileQueries, rows); ++row) {
      tile[count++] = {chunk.queries.row<float>(row) + (heads.begin + slot) * head.key_dim, nullptr,
                       chunk.out.row<float>(row) + (heads.begin + slot) * head.value_dim,
                       static_cast<int32_t>(chunk.start + row + 1)};
    }
    workers.kernels().attend(
        {{tile, count}, softmax_ + slot * rows + top, window, pages, chunk.scale}, head);
  });
}

}  // namespace tandem
