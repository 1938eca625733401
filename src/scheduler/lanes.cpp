#include "scheduler/lanes.hpp"

#include <algorithm>

namespace tandem {

Lanes::Lanes(const SchedulerLimits& limits) : lane_slots_(limits.sequences) {
  for (int lane = 0; lane < limits.lanes; ++lane) lanes_.emplace_back(limits);
}

std::optional<StepPlan> Lanes::plan() {
  StepPlan joined;
  std::vector<Part> parts;
  for (int lane = 0; lane < std::ssize(lanes_); ++lane) {
    std::optional<StepPlan> plan = lanes_[lane].plan();
    if (!plan) continue;
    parts.push_back({lane, plan->step, plan->sequences.size()});
    for (SequenceStep& sequence : plan->sequences) {
      sequence.lane = lane;
      sequence.slot += lane * lane_slots_;
      joined.sequences.push_back(std::move(sequence));
    }
  }
  if (parts.empty()) return std::nullopt;
  joined.step = next_step_++;
  in_flight_.push_back(std::move(parts));
  return joined;
}

std::vector<SequenceEvent> Lanes::commit(StepResult result) {
  std::vector<SequenceEvent> events;
  size_t next = 0;
  for (const Part& part : in_flight_.at(0)) {
    StepResult own{.step = part.step};
    while (own.tokens.size() < part.sequences) {
      own.tokens.push_back(std::move(result.tokens.at(next++)));
    }
    const std::vector<SequenceEvent> more = lanes_[part.lane].commit(own);
    events.insert(events.end(), more.begin(), more.end());
  }
  in_flight_.pop_front();
  return events;
}

bool Lanes::idle() const { return std::ranges::all_of(lanes_, &Scheduler::idle); }

SchedulerCounts Lanes::counts() const {
  SchedulerCounts counts;
  for (const Scheduler& lane : lanes_) counts += lane.counts();
  counts.steps = next_step_;
  return counts;
}

}  // namespace tandem
