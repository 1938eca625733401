#pragma once

#include <deque>
#include <vector>

#include "scheduler/scheduler.hpp"

namespace tandem {

/// A replica's schedulers, one for each lane, whose plans run together as one step. Each lane has
/// pages of its own. Without DP attention there is one.
class Lanes {
 public:
  explicit Lanes(const SchedulerLimits& limits);

  void submit(int lane, Submission submission) { lanes_[lane].submit(std::move(submission)); }
  void cancel(int lane, RequestId id) { lanes_[lane].cancel(id); }
  /// As Scheduler's. The sequences are in order of lane.
  std::optional<StepPlan> plan();
  std::vector<SequenceEvent> commit(StepResult result);

  bool idle() const;
  size_t plans_in_flight() const { return in_flight_.size(); }
  SchedulerCounts counts() const;

 private:
  struct Part {
    int lane;
    int64_t step;
    size_t sequences;
  };

  int32_t lane_slots_;
  std::deque<Scheduler> lanes_;
  std::deque<std::vector<Part>> in_flight_;
  int64_t next_step_ = 0;
};

}  // namespace tandem
