#include "layout/layout.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "layout/split.hpp"
#include "layout/stages.hpp"

namespace tandem {
namespace {

/// Cuts at this multiple keep every shard's rows aligned for vector loads and tensor cores.
constexpr int64_t kColumnUnit = 32;

using HeadSplit = std::vector<Range>;
using Shares = std::span<const double>;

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

HeadSplit split_heads(const ModelShape& shape, Shares shares) {
  const int64_t ranks = std::ssize(shares);
  HeadSplit heads;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    heads.push_back(split(shape.query_heads, shares, rank));
  }
  if (ranks < shape.kv_heads || !all_equal(shares)) return heads;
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

/// The shards of one stage's group, whose members have `shares`.
std::vector<Shard> split_stage(const ModelShape& shape, const Parallelism& parallelism,
                               Range layers, Shares shares) {
  // FP8 weights are dealt out in whole blocks, which keeps their scales few.
  const int64_t unit = std::max({kColumnUnit, shape.scale_block.rows, shape.scale_block.cols});
  const ExpertShape& experts = shape.experts;
  const int lane_size = parallelism.tensor / parallelism.lanes();
  std::vector<Shard> shards;
  for (int first = 0; first < parallelism.tensor; first += lane_size) {
    for (const Range queries : split_heads(shape, shares.subspan(first, lane_size))) {
      const int64_t member = std::ssize(shards);
      const Range ids = split(shape.vocab, shares, member, kColumnUnit);
      Shard shard{.layers = layers,
                  .embedding = layers.begin == 0 ? ids : Range{},
                  .vocab = layers.end == shape.layers ? ids : Range{},
                  .ffn = split(shape.ffn, shares, member, unit),
                  .experts = {0, experts.count},
                  .expert_width = {0, experts.width},
                  .shared_width = split(experts.shared_width, shares, member, unit)};
      if (parallelism.expert) {
        shard.experts = split(experts.count, shares, member);
      } else {
        shard.expert_width = split(experts.width, shares, member, unit);
      }
      give_heads(shape, queries, shard);
      shards.push_back(std::move(shard));
    }
  }
  return shards;
}

/// All ranks, such that runs of `group` lie on one host for as long as that is possible.
std::vector<int> seating_order(std::span<const std::string> hosts, size_t group) {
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
    if (rest.size() < group) return seating_order(hosts, 1);
    const auto cut = rest.begin() + static_cast<ptrdiff_t>(group);
    whole.insert(whole.begin(), rest.begin(), cut);
    rest.erase(rest.begin(), cut);
  }
  whole.insert(whole.end(), rest.begin(), rest.end());
  return whole;
}

void seat_replica(const ModelShape& shape, int replica, Shares room, Layout& layout) {
  const Parallelism& parallelism = layout.parallelism;
  std::vector<std::vector<double>> shares(parallelism.pipeline);
  std::vector<double> stage_room;
  for (int stage = 0; stage < parallelism.pipeline; ++stage) {
    for (int member = 0; member < parallelism.tensor; ++member) {
      shares[stage].push_back(room.empty() ? 1 : room[layout.rank_at(replica, stage, member)]);
    }
    stage_room.push_back(std::accumulate(shares[stage].begin(), shares[stage].end(), 0.0));
  }
  const std::vector<Range> layers = room.empty() ? stages_by_work(shape, parallelism.pipeline)
                                                 : stages_by_room(shape, stage_room);
  const int lane_size = parallelism.tensor / parallelism.lanes();
  for (int stage = 0; stage < parallelism.pipeline; ++stage) {
    std::vector<Shard> shards = split_stage(shape, parallelism, layers[stage], shares[stage]);
    for (int member = 0; member < parallelism.tensor; ++member) {
      const int rank = layout.rank_at(replica, stage, member);
      layout.seats[rank] = {replica, stage, member, member / lane_size};
      Shard& shard = layout.shards[rank] = std::move(shards[member]);
      if (layout.shares_head && stage == 0) shard.vocab = shard.embedding;
    }
  }
}

}  // namespace

std::vector<int> Layout::group_of(int rank) const {
  const Seat& seat = seats[rank];
  if (seat.idle()) return {rank};
  std::vector<int> ranks(parallelism.tensor);
  for (int member = 0; member < parallelism.tensor; ++member) {
    ranks[member] = rank_at(seat.replica, seat.stage, member);
  }
  return ranks;
}

std::vector<int> Layout::pipeline_of(int rank) const {
  const Seat& seat = seats[rank];
  if (seat.idle()) return {rank};
  std::vector<int> ranks(parallelism.pipeline);
  for (int stage = 0; stage < parallelism.pipeline; ++stage) {
    ranks[stage] = rank_at(seat.replica, stage, seat.member);
  }
  return ranks;
}

Layout make_layout(const ModelShape& shape, const Parallelism& parallelism,
                   std::span<const std::string> hosts, std::span<const double> room) {
  Layout layout{.parallelism = parallelism,
                .seats = std::vector<Seat>(hosts.size()),
                .shards = std::vector<Shard>(hosts.size()),
                .seated = seating_order(hosts, parallelism.tensor),
                .shares_head = room.empty() && should_share_head(shape, parallelism.pipeline)};
  layout.seated.resize(parallelism.ranks());
  for (int replica = 0; replica < parallelism.replicas(); ++replica) {
    seat_replica(shape, replica, room, layout);
  }
  return layout;
}

}  // namespace tandem
