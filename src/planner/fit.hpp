#pragma once

#include <vector>

#include "planner/cluster.hpp"
#include "planner/footprint.hpp"

namespace tandem {

struct RankMemory {
  MemoryNeed need;  // with one whole context
  uint64_t free_memory = 0;

  /// Above 1 if it does not fit.
  double fullness() const;
};

/// How a model lies in a cluster's memory under one layout.
struct Fit {
  Layout layout;
  std::vector<double> ratios;      // by rank, as make_layout takes them; empty if they are equal
  std::vector<RankMemory> memory;  // by rank; zero for an idle one
  int64_t context = 0;             // the longest that every rank holds
  int64_t sequences = 0;           // whose recurrent state each DP group holds at once
  int64_t cache_tokens = 0;        // of each DP group
  bool fits = false;

  const RankMemory& fullest() const;
  /// Of all replicas and DP groups.
  int64_t all_cache_tokens() const { return cache_tokens * layout.parallelism.data; }
};

/// The context for whose sake shard sizes are made unequal, and a slower layout is taken.
int64_t useful_context(const Deployment& deployment);

/// Shard sizes are equal, unless a rank cannot then hold a useful context and following free memory
/// does better.
Fit fit_into(const Cluster& cluster, const Deployment& deployment, const Parallelism& parallelism);

}  // namespace tandem
