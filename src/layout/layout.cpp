#include "layout/layout.hpp"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

/// Cuts at this multiple keep every shard's rows aligned for vector loads and tensor cores.
constexpr int64_t kColumnUnit = 32;

using HeadSplit = std::vector<Range>;

Range kv_heads_for(Range queries, int64_t group) {
  if (queries.empty()) return {};
  return {queries.begin / group, ceil_div(queries.end, group)};
}

HeadSplit split_evenly(const ModelShape& shape, int ranks) {
  HeadSplit heads;
  for (int rank = 0; rank < ranks; ++rank) heads.push_back(split(shape.query_heads, ranks, rank));
  return heads;
}

/// Gives each KV head ranks of its own. There must be enough of them.
HeadSplit split_within_groups(const ModelShape& shape, int ranks, int64_t group) {
  HeadSplit heads;
  for (int64_t kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
    const int64_t sharers = split(ranks, shape.kv_heads, kv_head).size();
    for (int64_t sharer = 0; sharer < sharers; ++sharer) {
      const Range part = split(group, sharers, sharer);
      heads.push_back({kv_head * group + part.begin, kv_head * group + part.end});
    }
  }
  return heads;
}

/// The fullest rank sets the pace: first by its query heads, then by the cache that it holds.
std::pair<int64_t, int64_t> cost_of(const HeadSplit& heads, int64_t group) {
  std::pair<int64_t, int64_t> most;
  for (const Range queries : heads) {
    most = {std::max(most.first, queries.size()),
            std::max(most.second, kv_heads_for(queries, group).size())};
  }
  return most;
}

}  // namespace

Range split(int64_t count, int64_t parts, int64_t index, int64_t unit) {
  // Spreading the remainder, rather than putting it first, makes the cuts for 2n parts include
  // those for n, and so keeps whole groups of heads together.
  const auto cut = [&](int64_t at) {
    return std::min(ceil_div(ceil_div(count, unit) * at, parts) * unit, count);
  };
  return {cut(index), cut(index + 1)};
}

Layout tensor_parallel_layout(const ModelShape& shape, int ranks) {
  const int64_t group = shape.query_heads / shape.kv_heads;
  HeadSplit heads = split_evenly(shape, ranks);
  if (ranks >= shape.kv_heads) {
    HeadSplit grouped = split_within_groups(shape, ranks, group);
    if (cost_of(grouped, group) < cost_of(heads, group)) heads = std::move(grouped);
  }

  // FP8 weights are dealt out in whole blocks, which keeps their scales few.
  const int64_t unit = std::max({kColumnUnit, shape.scale_block.rows, shape.scale_block.cols});
  Layout layout;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range queries = heads[rank];
    Shard shard{.query_heads = queries,
                .kv_heads = kv_heads_for(queries, group),
                .ffn = split(shape.ffn, ranks, rank, unit),
                .vocab = split(shape.vocab, ranks, rank, kColumnUnit),
                .experts = {0, shape.experts.count},
                .expert_width = split(shape.experts.width, ranks, rank, unit),
                .shared_width = split(shape.experts.shared_width, ranks, rank, unit)};
    for (int64_t kv_head = shard.kv_heads.begin; kv_head <= shard.kv_heads.end; ++kv_head) {
      const int64_t first = std::clamp(kv_head * group, queries.begin, queries.end);
      shard.first_query.push_back(static_cast<int32_t>(first - queries.begin));
    }
    layout.shards.push_back(std::move(shard));
  }
  return layout;
}

}  // namespace tandem
