#pragma once

#include <deque>
#include <vector>

#include "comm/control.hpp"
#include "models/model.hpp"
#include "worker/batch_arrays.hpp"
#include "worker/sharded_sampler.hpp"
#include "worker/stage_link.hpp"
#include "worker/step_graphs.hpp"

namespace tandem {

/// One rank's part in the model. All of it outlives the worker.
struct RankParts {
  Backend& backend;
  Group& group;
  Group& pipeline;
  Control& control;
  const Model& model;
  const ModelShape& shape;
  const Layout& layout;
  DType cache_type;

  /// One page of one layer's cache, not yet given memory.
  KvCache cache() const;
  const Shard& shard() const { return layout.shards[control.rank()]; }
  /// One page in each of this rank's layers.
  size_t page_bytes() const { return shard().layers.size() * cache().page_bytes(); }
};

/// Executes plans on this rank. A replica's ranks start the same plans in the same order.
class Worker {
 public:
  /// An `eager` worker uses no graphs. It pads its steps all the same, and so gives the same bits.
  Worker(const RankParts& parts, const SchedulerLimits& limits, bool eager);

  /// The device memory that a worker takes besides its pages.
  static size_t workspace_bytes(const RankParts& parts, const SchedulerLimits& limits);

  size_t in_flight() const { return in_flight_.size(); }
  /// The most steps that may be in flight.
  size_t capacity() const { return stagings_.size(); }
  bool busy() const { return in_flight() > 0; }
  bool full() const { return in_flight() == capacity(); }
  uint64_t graph_replays() const { return graphs_.replays(); }

  /// Enqueues a step, without allocating device memory or waiting for the device.
  void start(const StepPlan& plan);
  /// Whether the oldest step is ready to collect. Throws if the device has failed or stalled.
  bool finished();
  /// Waits for the oldest step. Only the stage that ran the head has tokens.
  StepResult collect();

 private:
  struct Workspace {
    Workspace(Arena& arena, const RankParts& parts, const SchedulerLimits& limits);

    /// Lies in the scratch, which is free once the layers have run.
    TensorView head_input(int64_t logit_rows) const;

    std::byte* batch;
    StageLink link;
    TensorView sum;
    TensorView normed;
    TensorView scratch;
    TensorView router_logits;
    ExpertChoice* choices;
    ShardedSampler sampler;
  };
  /// The host memory that one step in flight uses.
  struct Staging {
    Buffer batch;
    Buffer tokens;
    Buffer head_input;
  };
  struct Flight {
    int64_t step;
    const Staging* staging;
    std::vector<Range> logit_rows;  // by sequence of the plan
    size_t head_input_bytes;
    Fence done;
  };

  bool runs_head(Leg leg) const {
    return leg == Leg::kHead || (leg == Leg::kWhole && workspace_.link.last());
  }
  void take_input(const StepPlan& plan, const Batch& batch, const Staging& staging);
  void run(const FilledBatch& filled, StepKind kind);
  void run_layers(const Pass& pass);
  void give_output(Leg leg, const Batch& batch, Flight& flight);

  RankParts parts_;
  SchedulerLimits limits_;
  bool pads_;
  bool asynchronous_;
  bool eager_;
  Buffer workspace_block_;
  Arena arena_;
  Workspace workspace_;
  std::vector<Buffer> cache_blocks_;
  std::vector<KvCache> caches_;
  std::vector<Staging> stagings_;
  size_t started_ = 0;
  std::deque<Flight> in_flight_;
  Clock::time_point oldest_began_;
  // Last, so that it goes first: freeing memory waits for the stream, and after a fault that waits
  // for NCCL's abort, which waits until the graphs are gone.
  StepGraphs graphs_;
};

}  // namespace tandem
