#include "parallel/axis.hpp"
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace tandem {
namespace {

/// An axis of `count` units, of which a shard holds `mine`.
struct Extent {
  int64_t count;
  Range mine = {0, count};
  int64_t unit = 1;
};

Extent extent_of(Axis axis, const ModelShape& shape, const Shard& shard) {
  const MlaShape& latent = shape.latent;
  const auto heads_of = [&](int64_t width) {
    return Extent{shape.query_heads, shard.query_heads, latent.width > 0 ? width : shape.head_dim};
  };
  const DeltaShape& delta = shape.delta;
  const auto key_heads_of = [&](int64_t width) {
    return Extent{delta.key_heads, shard.delta_heads, width};
  };
  switch (axis) {
    case Axis::kHidden:
      break;
    case Axis::kHeadDim:
      return {shape.head_dim};
    case Axis::kLatent:
      return {latent.width};
    case Axis::kQueryRank:
      return {latent.query_rank};
    case Axis::kRouter:
      return {shape.experts.count};
    case Axis::kScalar:
      return {1};
    case Axis::kIndexHeads:
      return {shape.indexer.heads};
    case Axis::kIndexQueries:
      return {shape.indexer.heads * shape.indexer.head_dim};
    case Axis::kIndexDim:
      return {shape.indexer.head_dim};
    case Axis::kDeltaValueDim:
      return {delta.value_dim};
    case Axis::kDeltaKeys:
      return key_heads_of(delta.key_dim);
    case Axis::kDeltaValues:
      return key_heads_of(delta.value_heads / delta.key_heads * delta.value_dim);
    case Axis::kDeltaHeads:
      return key_heads_of(delta.value_heads / delta.key_heads);
    case Axis::kQueries:
      return heads_of(latent.plain + latent.rotary);
    case Axis::kKeys:
      return {shape.kv_heads, shard.kv_heads, shape.head_dim};
    case Axis::kValues:
      return heads_of(latent.value);
    case Axis::kLatentUp:
      return heads_of(latent.plain + latent.value);
    case Axis::kFfn:
      return {shape.ffn, shard.ffn};
    case Axis::kExpertWidth:
      return {shape.experts.width, shard.expert_width};
    case Axis::kSharedWidth:
      return {shape.experts.shared_width, shard.shared_width};
    case Axis::kMtpInput:
      return {2 * shape.hidden, shard.mtp_input};
    case Axis::kEmbedding:
      return {shape.vocab, shard.embedding};
    case Axis::kVocab:
      return {shape.vocab, shard.vocab};
  }
  return {shape.hidden};
}

}  // namespace

int64_t size_of(Axis axis, const ModelShape& shape) {
  const Extent extent = extent_of(axis, shape, {});
  return extent.count * extent.unit;
}

int64_t unit_of(Axis axis, const ModelShape& shape) { return extent_of(axis, shape, {}).unit; }

Range range_of(Axis axis, const ModelShape& shape, const Shard& shard) {
  const Extent extent = extent_of(axis, shape, shard);
  return extent.mine.scaled(extent.unit);
}

Range split(int64_t count, int64_t parts, int64_t index, int64_t unit) {
  // Spreading the remainder, rather than putting it first, makes the cuts for 2n parts include
  // those for n, and so keeps whole groups of heads together.
  const auto cut = [&](int64_t at) {
    return std::min(ceil_div(ceil_div(count, unit) * at, parts) * unit, count);
  };
  return {cut(index), cut(index + 1)};
}

Range split(int64_t count, std::span<const double> ratios, int64_t index, int64_t unit) {
  if (all_equal(ratios)) return split(count, std::ssize(ratios), index, unit);
  const double total = std::accumulate(ratios.begin(), ratios.end(), 0.0);
  const auto cut = [&](int64_t at) {
    const double before = std::accumulate(ratios.begin(), ratios.begin() + at, 0.0);
    const auto units = static_cast<double>(ceil_div(count, unit));
    return std::min<int64_t>(std::llround(units * (before / total)) * unit, count);
  };
  return {cut(index), cut(index + 1)};
}

bool all_equal(std::span<const double> ratios) {
  return std::ranges::adjacent_find(ratios, std::not_equal_to()) == ratios.end();
}

}  // namespace tandem
