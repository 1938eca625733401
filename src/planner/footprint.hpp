#pragma once

// A rank's memory: what its model declares, and what the worker and the backend set aside for that.

#include <cstdint>

#include "planner/dry_run.hpp"
#include "scheduler/step.hpp"
#include "tandem/options.hpp"

namespace tandem {

struct DraftModelCost {
  ModelShape shape;
  ShardCost cost;
};

/// A model, and those of the engine's settings that its memory and speed depend on.
struct Deployment {
  std::shared_ptr<const DryRun> model;
  ModelShape shape;
  bool gpu = false;
  ElementTypes types{};
  /// Backend::reserved_bytes, of the largest card unless the real one is known.
  std::function<size_t(const OpLimits&)> reserved_bytes;
  int64_t context = 0;               // the longest that is wanted
  int64_t least_context = 0;         // below which the engine refuses to start
  int64_t preferred_context = 8192;  // see useful_context
  // Of a replica.
  int64_t sequences = 0;
  int64_t step_tokens = 0;
  bool prefix_caching = false;
  DraftSettings drafts;
  std::optional<DraftModelCost> draft_model;
  /// The same with --speculate mtp, if it could have that and has no speculation.
  std::function<Deployment()> with_mtp;
  /// The same with --quantization int4, unless it is quantised already.
  std::function<Deployment()> in_four_bits;
  /// The same with --kv-cache-dtype fp8, unless it has that.
  std::function<Deployment()> with_float8_cache;

  /// Null unless `rank` runs it.
  const DraftModelCost* draft_model_on(const Layout& layout, int rank) const {
    return draft_model && layout.drafts_alone(rank) ? &*draft_model : nullptr;
  }
};

/// For a sequence in a step.
int32_t most_drafts(const EngineOptions& options);
/// `stored` is the draft checkpoint's type.
DraftModelCost draft_model_cost(const ModelSpec& draft, DType stored, const Deployment& target);
/// `stored` is the checkpoint's type, and `type` what --dtype settles on. It has no `draft_model`
/// yet.
Deployment deployment_of(const EngineOptions& options, const ModelSpec& spec, bool gpu,
                         DType stored, DType type);
/// With no context and no pages.
SchedulerLimits limits_of(const Deployment& deployment, const Parallelism& parallelism);
/// The weights of the whole model, on one rank.
uint64_t model_bytes(const Deployment& deployment);

struct MemoryNeed {
  uint64_t weights = 0;
  uint64_t workspace = 0;
  uint64_t cache = 0;

  uint64_t total() const { return weights + workspace + cache; }
};

/// A rank's memory, which grows by the page with the context.
struct Footprint {
  MemoryNeed fixed;  // with one sequence's recurrent state
  MemoryNeed page;
  uint64_t state_bytes = 0;
  // Recurrent states that would be useful besides.
  int64_t more_sequences = 0;
  int64_t snapshots = 0;
  int64_t least_context = 0;

  /// How many of those it gets: up to half of the memory that the least context leaves.
  int64_t more_states_in(uint64_t free_memory) const;
  /// Where states are short, running sequences and snapshots each get half.
  int64_t snapshots_among(int64_t more_states) const;
  MemoryNeed need_for(int64_t context) const;
  /// Beside those states.
  int64_t longest_context_in(uint64_t free_memory) const;
};

/// `cost` is that of the rank's real weights, or by default of a dry run.
Footprint footprint_of(const Deployment& deployment, const Layout& layout, int rank,
                       std::optional<ShardCost> cost = {});

}  // namespace tandem
