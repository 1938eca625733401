#pragma once

#include <deque>
#include <vector>

#include "scheduler/scheduler.hpp"

namespace tandem {

/// A replica's schedulers, one for each DP group, whose plans run together as one step. Each DP
/// group has pages of its own, and they share the step's rows. Without DP attention there is one.
class DpSchedulers {
 public:
  explicit DpSchedulers(const SchedulerLimits& limits);

  void submit(int dp_group, Submission submission) {
    dp_groups_[dp_group].submit(std::move(submission));
  }
  void cancel(RequestId id) {
    for (Scheduler& dp_group : dp_groups_) dp_group.cancel(id);
  }
  void set_time(Clock::time_point now) {
    for (Scheduler& dp_group : dp_groups_) dp_group.set_time(now);
  }
  /// As Scheduler's. The sequences are in order of DP group.
  std::optional<StepPlan> plan();
  std::vector<SequenceEvent> commit(StepResult result);
  std::vector<MaskedRows> masked_rows() const;

  bool idle() const;
  size_t plans_in_flight() const { return in_flight_.size(); }
  SchedulerCounts counts() const;

 private:
  struct Part {
    int dp_group;
    int64_t step;
    size_t sequences;
  };

  std::vector<std::optional<StepPlan>> plan_each();

  int32_t dp_slots_;
  int32_t step_tokens_;
  std::deque<Scheduler> dp_groups_;
  std::deque<std::vector<Part>> in_flight_;
  int64_t next_step_ = 0;
};

}  // namespace tandem
