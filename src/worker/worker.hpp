#pragma once

#include <deque>
#include <vector>

#include "comm/control.hpp"
#include "models/model.hpp"
#include "worker/batch_arrays.hpp"
#include "worker/sharded_sampler.hpp"
#include "worker/step_graphs.hpp"

namespace tandem {

/// One rank's part in the model. All of it outlives the worker.
struct RankParts {
  Backend& backend;
  Group& group;
  const Control& control;
  const Model& model;
  const ModelShape& shape;
  const Layout& layout;
  DType cache_type;

  /// One page of one layer's cache, not yet given memory.
  KvCache cache() const;
  /// One page in every layer.
  size_t page_bytes() const { return shape.layers * cache().page_bytes(); }
};

/// Executes plans on this rank. Every rank starts and collects the same plans in the same order.
class Worker {
 public:
  /// An `eager` worker uses no graphs. It pads its steps all the same, and so gives the same bits.
  Worker(const RankParts& parts, const SchedulerLimits& limits, bool eager);

  /// The device memory that a worker takes besides its pages.
  static size_t workspace_bytes(const RankParts& parts, const SchedulerLimits& limits);

  bool busy() const { return !in_flight_.empty(); }
  /// Whether a step must be collected before another is started.
  bool full() const { return in_flight_.size() == stages_.size(); }
  uint64_t graph_replays() const { return graphs_.replays(); }

  /// Enqueues a step, without allocating device memory or waiting for the device.
  void start(const StepPlan& plan);
  /// Waits for the oldest step.
  StepResult collect();

 private:
  struct Workspace {
    Workspace(Arena& arena, const RankParts& parts, const SchedulerLimits& limits);

    std::byte* batch;
    TensorView residual;
    TensorView sum;
    TensorView normed;
    TensorView scratch;
    TensorView router_logits;
    ExpertChoice* choices;
    ShardedSampler sampler;
  };
  /// The host memory that one step in flight uses.
  struct Stage {
    Buffer batch;
    Buffer tokens;
  };
  struct Flight {
    int64_t step;
    std::vector<int32_t> logit_rows;  // by sequence
    Fence done;
  };

  const Stage& stage_of(int64_t step) const { return stages_[step % stages_.size()]; }
  void run(const Batch& batch, bool whole_rows);
  void wait_for(Fence fence);

  RankParts parts_;
  SchedulerLimits limits_;
  bool pads_;
  bool eager_;
  Buffer workspace_block_;
  Arena arena_;
  Workspace workspace_;
  std::vector<Buffer> cache_blocks_;
  std::vector<KvCache> caches_;
  std::vector<Stage> stages_;
  std::deque<Flight> in_flight_;
  // Last, so that it goes first: freeing memory waits for the stream, and after a fault that waits
  // for NCCL's abort, which waits until the graphs are gone.
  StepGraphs graphs_;
};

}  // namespace tandem
