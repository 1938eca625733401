#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/range.hpp"
#include "layout/parallelism.hpp"

namespace tandem {

/// One rank's part of the model. Any range may be empty. Within a replica, KV heads may be on
/// several ranks, each lane has all the heads, and two stages may share the head; all else is on
/// exactly one.
struct Shard {
  Range layers;
  Range embedding;  // token ids, on the first stage
  Range vocab;      // the head's token ids, on the last, or on both that share it
  Range query_heads;
  Range kv_heads;
  /// [kv_heads.size() + 1]: where each KV head's queries begin among this shard's query heads.
  std::vector<int32_t> first_query;
  Range ffn;
  Range experts;
  Range expert_width;  // of each of `experts`
  Range shared_width;
};

/// Where a rank works.
struct Seat {
  int replica = -1;  // -1 if the rank is idle
  int stage = 0;
  int member = 0;  // of the stage's group
  int lane = 0;

  bool idle() const { return replica < 0; }
};

struct Layout {
  Parallelism parallelism;
  std::vector<Seat> seats;    // by rank
  std::vector<Shard> shards;  // by rank
  std::vector<int> seated;    // ranks, [replicas, stages, members]; rank 0 is the first
  bool shares_head = false;   // whether its two stages take turns at the head

  int rank_at(int replica, int stage, int member) const {
    return seated[(replica * parallelism.pipeline + stage) * parallelism.tensor + member];
  }
  /// The ranks that share each layer with `rank`, by member. An idle rank is alone.
  std::vector<int> group_of(int rank) const;
  /// The ranks that are the same member as `rank` of their stages, by stage.
  std::vector<int> pipeline_of(int rank) const;
  /// The rank that schedules a replica's steps.
  int lead_of(int replica) const { return rank_at(replica, 0, 0); }
};

/// Divides a model between ranks, given each one's host. Any counts work, whether or not they
/// divide the heads, and ranks beyond `parallelism.ranks()` are idle. A group stays on one host
/// where it can.
///
/// With no `room`, each rank gets the same work. With each rank's room in bytes, its part of the
/// weights follows that.
Layout make_layout(const ModelShape& shape, const Parallelism& parallelism,
                   std::span<const std::string> hosts, std::span<const double> room = {});

}  // namespace tandem
