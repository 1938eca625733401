#pragma once

#include <deque>
#include <vector>

#include "comm/control.hpp"
#include "models/model.hpp"
#include "worker/batch_arrays.hpp"
#include "worker/device_times.hpp"
#include "worker/sharded_sampler.hpp"
#include "worker/stage_link.hpp"
#include "worker/step_graphs.hpp"

namespace tandem {

/// One rank's part in the model. All of it outlives the worker.
struct RankParts {
  Backend& backend;
  Communicator& group;
  Communicator& pipeline;
  Control& control;
  const Model& model;
};

/// What decides the size of a worker's workspace, beside the scheduler's limits.
struct WorkerShape {
  const ModelShape& model;
  const Layout& layout;
  int rank;
  ElementTypes types;
  int64_t scratch_cols;
};

/// Executes plans on this rank. A replica's ranks start the same plans in the same order.
class Worker {
 public:
  /// An `eager` worker uses no graphs. It pads its steps all the same, and so gives the same bits.
  Worker(const RankParts& parts, const WorkerShape& shape, const SchedulerLimits& limits,
         bool eager, const Reporter& reporter);

  /// The device memory that a worker takes.
  static size_t workspace_bytes(const WorkerShape& shape, const SchedulerLimits& limits);

  size_t in_flight() const { return in_flight_.size(); }
  /// The most steps that may be in flight.
  size_t capacity() const { return stagings_.size(); }
  bool busy() const { return in_flight() > 0; }
  bool full() const { return in_flight() == capacity(); }
  uint64_t graph_replays() const { return graphs_.replays(); }
  /// Null on the CPU, whose groups keep the times.
  const DeviceTimes* device_times() const { return timeline_ != nullptr ? &times_ : nullptr; }

  // Both only enqueue: they neither allocate device memory nor wait for the device.
  void start(const StepPlan& plan);
  void sample(const SampleCommand& command);

  /// Whether the oldest step is ready to collect. Throws if the device has failed.
  bool finished();
  /// Waits for the oldest step. Only the stage that ran the LM head has tokens.
  StepResult collect();
  /// Follows the last step, on every rank of the replica.
  void finish();

 private:
  struct Workspace {
    Workspace(Arena& arena, const WorkerShape& shape, const SchedulerLimits& limits);

    /// Lies in the scratch, which is free once the layers have run.
    TensorView lm_head_input(int64_t logit_rows) const;

    StageLink link;
    TensorView partial;
    TensorView normed;
    TensorView scratch;
    TensorView router_logits;
    ExpertChoice* choices;
    ShardedSampler sampler;
    std::byte* batch;  // last, as it alone grows with the context
  };
  /// The host memory that one step in flight uses.
  struct Staging {
    Buffer batch;
    Buffer masks;
    Buffer tokens;
  };
  struct Flight {
    int64_t step;
    const Staging* staging;
    std::vector<Range> logit_rows;  // by sequence of the plan
    FilledBatch filled;
    StepKind kind;
    std::optional<Fence> done;  // once all of it is enqueued
  };

  void enqueue(Flight& flight, StepKind::Part part);
  void run_forward(const FilledBatch& filled);
  void run_sampling(const Batch& batch, bool whole_rows);
  void compute_logits(const Batch& batch, int32_t first);

  RankParts parts_;
  WorkerShape shape_;
  SchedulerLimits limits_;
  bool pads_;
  bool asynchronous_;
  bool eager_;
  Buffer workspace_block_;
  Arena arena_;
  Workspace workspace_;
  PageTables page_tables_;
  std::vector<Staging> stagings_;
  size_t started_ = 0;
  std::deque<Flight> in_flight_;
  Timeline* timeline_;
  DeviceTimes times_;
  std::shared_ptr<void> watched_;  // while the tracker reads the timeline
  // Last, so that it goes first: freeing memory waits for the stream, and after a fault that waits
  // for NCCL's abort, which waits until the graphs are gone.
  StepGraphs graphs_;
};

}  // namespace tandem
