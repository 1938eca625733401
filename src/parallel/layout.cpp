#include "parallel/layout.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "parallel/axis.hpp"
#include "parallel/stages.hpp"

namespace tandem {
namespace {

/// Cuts at this multiple keep every shard's rows aligned for vector loads and tensor cores.
constexpr int64_t kColumnUnit = 32;

using HeadSplit = std::vector<Range>;
using Ratios = std::span<const double>;

Range kv_heads_for(Range queries, int64_t group) {
  if (queries.empty()) return {};
  return {queries.begin / group, ceil_div(queries.end, group)};
}

/// Gives each KV head ranks of its own. There must be enough of them.
HeadSplit split_within_groups(const ModelShape& shape, int64_t ranks, int64_t group) {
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

HeadSplit split_heads(const ModelShape& shape, Ratios ratios) {
  const int64_t ranks = std::ssize(ratios);
  HeadSplit heads;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    heads.push_back(split(shape.query_heads, ratios, rank));
  }
  if (ranks < shape.kv_heads || !all_equal(ratios)) return heads;
  const int64_t group = shape.query_heads / shape.kv_heads;
  HeadSplit grouped = split_within_groups(shape, ranks, group);
  return cost_of(grouped, group) < cost_of(heads, group) ? grouped : heads;
}

void give_heads(const ModelShape& shape, Range queries, Shard& shard) {
  const int64_t group = shape.query_heads / shape.kv_heads;
  shard.query_heads = queries;
  shard.kv_heads = kv_heads_for(queries, group);
  for (int64_t kv_head = shard.kv_heads.begin; kv_head <= shard.kv_heads.end; ++kv_head) {
    const int64_t first = std::clamp(kv_head * group, queries.begin, queries.end);
    shard.first_query.push_back(static_cast<int32_t>(first - queries.begin));
  }
}

/// The shards of one stage's group, whose members have `ratios`.
std::vector<Shard> split_stage(const ModelShape& shape, const Parallelism& parallelism,
                               Range layers, Ratios ratios) {
  // Quantised weights are dealt out in whole blocks, which keeps their scales few.
  const WeightFormat& format = shape.quantization;
  const int64_t across = format.by_channel() && !format.grouped() ? 1 : format.scale_cols;
  const int64_t unit = std::max({kColumnUnit, format.scale_rows,
                                 across == 0 ? 0 : std::gcd(across, WeightFormat::kLargestBlock)});
  const ExpertShape& experts = shape.experts;
  const int attention_tp = parallelism.tensor / parallelism.dp_groups();
  std::vector<Shard> shards;
  for (int first = 0; first < parallelism.tensor; first += attention_tp) {
    for (const Range queries : split_heads(shape, ratios.subspan(first, attention_tp))) {
      const int64_t member = std::ssize(shards);
      const Range ids = split(shape.vocab, ratios, member, kColumnUnit);
      Shard shard{.layers = layers,
                  .embedding = layers.begin == 0 ? ids : Range{},
                  .vocab = layers.end == shape.layers ? ids : Range{},
                  .delta_heads = split(shape.delta.key_heads, ratios.subspan(first, attention_tp),
                                       member - first),
                  .ffn = split(shape.ffn, ratios, member, unit),
                  .experts = {0, experts.count},
                  .expert_width = {0, experts.width},
                  .shared_width = split(experts.shared_width, ratios, member, unit),
                  .mtp = shape.mtp && layers.end == shape.layers,
                  .mtp_input = split(2 * shape.hidden, ratios, member, unit)};
      if (parallelism.expert) {
        shard.experts = split(experts.count, ratios, member);
      } else {
        shard.expert_width = split(experts.width, ratios, member, unit);
      }
      give_heads(shape, queries, shard);
      shards.push_back(std::move(shard));
    }
  }
  return shards;
}

/// All ranks, such that runs of `group` lie on one host for as long as that is possible.
std::vector<int> placement_order(std::span<const std::string> hosts, size_t group) {
  std::vector<std::vector<int>> by_host;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    const auto known = std::ranges::find_if(
        by_host, [&](const std::vector<int>& ranks) { return hosts[ranks[0]] == hosts[rank]; });
    (known == by_host.end() ? by_host.emplace_back() : *known).push_back(rank);
  }
  std::vector<int> whole;
  std::vector<int> rest;
  for (const std::vector<int>& ranks : by_host) {
    const auto cut = ranks.begin() + static_cast<ptrdiff_t>(ranks.size() / group * group);
    whole.insert(whole.end(), ranks.begin(), cut);
    rest.insert(rest.end(), cut, ranks.end());
  }
  if (whole.empty() || whole[0] != 0) {
    // Rank 0 serves the requests, so its group comes first, even if that spans hosts.
    if (rest.size() < group) return placement_order(hosts, 1);
    const auto cut = rest.begin() + static_cast<ptrdiff_t>(group);
    whole.insert(whole.begin(), rest.begin(), cut);
    rest.erase(rest.begin(), cut);
  }
  whole.insert(whole.end(), rest.begin(), rest.end());
  return whole;
}

void place_replica(const ModelShape& shape, int replica, Ratios free_memory, Layout& layout) {
  const Parallelism& parallelism = layout.parallelism;
  std::vector<std::vector<double>> ratios(parallelism.pipeline);
  std::vector<double> stage_memory;
  for (int stage = 0; stage < parallelism.pipeline; ++stage) {
    for (int member = 0; member < parallelism.tensor; ++member) {
      ratios[stage].push_back(
          free_memory.empty() ? 1 : free_memory[layout.rank_at(replica, stage, member)]);
    }
    stage_memory.push_back(std::accumulate(ratios[stage].begin(), ratios[stage].end(), 0.0));
  }
  const std::vector<Range> layers = free_memory.empty()
                                        ? stages_by_work(shape, parallelism.pipeline)
                                        : stages_by_memory(shape, stage_memory);
  const int attention_tp = parallelism.tensor / parallelism.dp_groups();
  for (int stage = 0; stage < parallelism.pipeline; ++stage) {
    std::vector<Shard> shards = split_stage(shape, parallelism, layers[stage], ratios[stage]);
    for (int member = 0; member < parallelism.tensor; ++member) {
      const int rank = layout.rank_at(replica, stage, member);
      layout.coords[rank] = {replica, stage, member, member / attention_tp};
      layout.shards[rank] = std::move(shards[member]);
    }
  }
}

}  // namespace

std::vector<int> Layout::group_of(int rank) const {
  const RankCoords& own = coords[rank];
  if (own.idle()) return {rank};
  std::vector<int> ranks(parallelism.tensor);
  for (int member = 0; member < parallelism.tensor; ++member) {
    ranks[member] = rank_at(own.replica, own.stage, member);
  }
  return ranks;
}

std::vector<int> Layout::dp_group_of(int rank) const {
  std::vector<int> ranks = group_of(rank);
  std::erase_if(ranks, [&](int other) { return coords[other].dp_group != coords[rank].dp_group; });
  return ranks;
}

std::vector<int> Layout::pipeline_of(int rank) const {
  const RankCoords& own = coords[rank];
  if (own.idle()) return {rank};
  std::vector<int> ranks(parallelism.pipeline);
  for (int stage = 0; stage < parallelism.pipeline; ++stage) {
    ranks[stage] = rank_at(own.replica, stage, own.member);
  }
  return ranks;
}

Layout make_layout(const ModelShape& shape, const Parallelism& parallelism,
                   std::span<const std::string> hosts, std::span<const double> free_memory) {
  Layout layout{.parallelism = parallelism,
                .coords = std::vector<RankCoords>(hosts.size()),
                .shards = std::vector<Shard>(hosts.size()),
                .active = placement_order(hosts, parallelism.tensor)};
  layout.active.resize(parallelism.ranks());
  for (int replica = 0; replica < parallelism.replicas(); ++replica) {
    place_replica(shape, replica, free_memory, layout);
  }
  return layout;
}

Shard draft_shard(const ModelShape& draft, int64_t target_vocab) {
  Shard shard = make_layout(draft, {}, std::vector<std::string>(1)).shards.front();
  shard.embedding = shard.vocab = {0, std::min(draft.vocab, target_vocab)};
  return shard;
}

}  // namespace tandem
