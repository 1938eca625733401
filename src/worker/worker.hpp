#pragma once

#include <deque>
#include <vector>

#include "comm/control.hpp"
#include "comm/solo_communicator.hpp"
#include "worker/device_times.hpp"
#include "worker/drafter.hpp"
#include "worker/workspace.hpp"

namespace tandem {

/// One rank's part in the model. All of it outlives the worker.
struct RankParts {
  Backend& backend;
  Communicator& group;
  Communicator& dp_group;  // alone, unless attention is both DP and split
  Communicator& pipeline;
  Control& control;
  const Model& model;
  const Model* draft_model = nullptr;  // if this rank runs one
};

/// Executes plans on this rank. A replica's ranks start the same plans in the same order.
class Worker {
 public:
  /// An `eager` worker uses no graphs. It pads its steps all the same, and so gives the same bits.
  Worker(const RankParts& parts, const WorkerShape& shape, const SchedulerLimits& limits,
         bool eager, const Reporter& reporter);

  size_t in_flight() const { return in_flight_.size(); }
  /// The most steps that may be in flight.
  size_t capacity() const { return stagings_.size(); }
  bool busy() const { return in_flight() > 0; }
  bool full() const { return in_flight() == capacity(); }
  uint64_t graph_replays() const { return graphs_.replays() + draft_model_graphs_.replays(); }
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
  /// The host memory that one step in flight uses.
  struct Staging {
    Buffer batch;
    Buffer masks;
    Buffer tokens;
    Buffer drafts;
  };
  struct Flight {
    int64_t step;
    const Staging* staging;
    BatchWriter writer;
    // By sequence of the plan.
    std::vector<BatchEntry> entries;
    std::vector<DraftRequest> requests;
    int32_t masks = 0;  // that its rows wait for
    PlacedBatch placed;
    StepKind kind;
    std::optional<Fence> done;  // once all of it is enqueued
    bool settled = true;        // whether its time is typical
    Clock::time_point began = Clock::now();
    StepSpans spans;  // by the host's clock
  };

  RowShares shares_of(const Flight& flight) const {
    return {parts_.group, self_, flight.placed.dp_rows};
  }
  void make_drafter();
  void enqueue(Flight& flight, StepKind::Part part);
  void enqueue_drafts(Flight& flight);
  void share_drafts(const Flight& flight);
  void run_forward(Flight& flight);
  void run_sampling(const Batch& batch, SampledFrom from);
  void compute_logits(const Batch& batch, int32_t first);

  RankParts parts_;
  WorkerShape shape_;
  DpMember self_;
  SchedulerLimits limits_;
  bool pads_;
  bool asynchronous_;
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
  SoloCommunicator alone_;
  std::optional<Drafter> drafter_;
  // Last, so that they go first: freeing memory waits for the stream, and after a fault that waits
  // for NCCL's abort, which waits until the graphs are gone.
  StepGraphs graphs_;
  StepGraphs draft_model_graphs_;
};

}  // namespace tandem
