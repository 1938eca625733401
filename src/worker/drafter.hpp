#pragma once

#include "models/model.hpp"
#include "worker/activations.hpp"
#include "worker/sharded_sampler.hpp"
#include "worker/step_graphs.hpp"

namespace tandem {

/// Makes a step's drafts with a network: the target's MTP layer, on the whole group, or a draft
/// model, on one rank. The first pass reads the tokens that the step has settled, and each further
/// one the latest draft. It draws with the target's noise, so that the two agree as often as they
/// can.
class Drafter {
 public:
  /// All of it outlives the drafter.
  struct Parts {
    BatchRole role;
    Backend& backend;
    Communicator& group;
    DpMember self;
    const Model& model;
    const Activations& activations;
    TensorView residual;
    TensorView head_input;  // a row for each sequence that may draft
    const ShardedSampler& sampler;
    const SamplerState& state;
    StepGraphs& graphs;
  };

  Drafter(const Parts& parts, const SchedulerLimits& limits, int32_t dp_group)
      : parts_(parts), limits_(limits), dp_group_(dp_group) {}

  /// Follows the sampling of `step`, with a request for each of its `entries`. Returns as
  /// StepGraphs::run does.
  bool enqueue(BatchWriter& writer, std::span<const BatchEntry> entries, const PlacedBatch& step,
               std::span<const DraftRequest> requests) const;

 private:
  bool mtp() const { return parts_.role == BatchRole::kMtp; }
  BatchEntry first_entry(const BatchEntry& verified, const DraftRequest& request) const;
  void run_pass(const PlacedBatch& placed, bool first) const;

  Parts parts_;
  SchedulerLimits limits_;
  int32_t dp_group_;
};

}  // namespace tandem
