#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/range.hpp"
#include "parallel/parallelism.hpp"

namespace tandem {

/// One rank's part of the model. Any range may be empty. Within a replica, KV heads may be on
/// several ranks, and each DP group has all the heads; all else is on exactly one.
struct Shard {
  Range layers;
  Range embedding;  // token ids, on the first stage
  Range vocab;      // the LM head's token ids, on the last
  Range query_heads;
  Range kv_heads;
  /// [kv_heads.size() + 1]: where each KV head's queries begin among this shard's query heads.
  std::vector<int32_t> first_query;
  Range delta_heads;  // key heads, each with its value heads
  Range ffn;
  Range experts;
  Range expert_width;  // of each of `experts`
  Range shared_width;
  bool mtp = false;  // whether it has a part of the MTP layer: on the last stage
  Range mtp_input;
};

/// Where a rank works.
struct RankCoords {
  int replica = -1;  // -1 if the rank is idle
  int stage = 0;
  int member = 0;  // of the stage's group
  int dp_group = 0;

  bool idle() const { return replica < 0; }
};

struct Layout {
  Parallelism parallelism;
  std::vector<RankCoords> coords;  // by rank
  std::vector<Shard> shards;       // by rank
  std::vector<int> active;         // ranks, [replicas, stages, members]; rank 0 is the first

  int rank_at(int replica, int stage, int member) const {
    return active[(replica * parallelism.pipeline + stage) * parallelism.tensor + member];
  }
  /// The ranks that share each layer with `rank`, by member. An idle rank is alone.
  std::vector<int> group_of(int rank) const;
  /// Those of them that share its attention.
  std::vector<int> dp_group_of(int rank) const;
  /// The ranks that are the same member as `rank` of their stages, by stage.
  std::vector<int> pipeline_of(int rank) const;
  /// Whether `rank` would run a draft model: one does for each DP group, on the last stage.
  bool drafts_alone(int rank) const {
    const RankCoords& own = coords[rank];
    return !own.idle() && own.stage == parallelism.pipeline - 1 &&
           own.member % (parallelism.tensor / parallelism.dp_groups()) == 0;
  }
  /// The rank that schedules a replica's steps.
  int lead_of(int replica) const { return rank_at(replica, 0, 0); }
};

/// Divides a model between ranks, given each one's host. Any counts work, whether or not they
/// divide the heads, and ranks beyond `parallelism.ranks()` are idle. A group stays on one host
/// where it can.
///
/// With no `free_memory`, each rank gets the same work. With each rank's free memory in bytes, its
/// part of the weights follows that.
Layout make_layout(const ModelShape& shape, const Parallelism& parallelism,
                   std::span<const std::string> hosts, std::span<const double> free_memory = {});

/// All of a draft model, but for any token ids that its target's vocabulary lacks.
Shard draft_shard(const ModelShape& draft, int64_t target_vocab);

}  // namespace tandem
