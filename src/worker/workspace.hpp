#pragma once

#include <optional>

#include "worker/activations.hpp"
#include "worker/sharded_sampler.hpp"
#include "worker/stage_link.hpp"

namespace tandem {

/// What decides the size of a worker's workspace, beside the scheduler's limits.
struct WorkerShape {
  const ModelShape& model;
  const Layout& layout;
  int rank;
  ElementTypes types;
  int64_t scratch_cols;
  const ModelShape* draft_model = nullptr;  // if this rank runs one
  int64_t draft_scratch_cols = 0;
};

/// A worker's device memory.
struct Workspace {
  struct DraftModel {
    Activations activations;
    TensorView residual;
    ShardedSampler sampler;
  };

  Workspace(Arena& arena, const WorkerShape& shape, const SchedulerLimits& limits);

  static size_t bytes(const WorkerShape& shape, const SchedulerLimits& limits);

  /// Lies in the scratch, which is free once the layers have run.
  TensorView lm_head_input(int64_t logit_rows) const;

  StageLink link;
  Activations activations;
  ShardedSampler sampler;
  SamplerState state;
  std::span<std::byte> exchange;  // for Communicator::use_scratch
  std::optional<DraftModel> draft_model;
  TensorView draft_head_input;
  DraftSlot* gathered_drafts = nullptr;  // [members, a DP group's slots]
  std::byte* batch;                      // last, as it grows with the context in uneven steps
};

}  // namespace tandem
