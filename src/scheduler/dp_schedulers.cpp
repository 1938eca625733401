#include "scheduler/dp_schedulers.hpp"

#include <algorithm>
#include <utility>

namespace tandem {

DpSchedulers::DpSchedulers(const SchedulerLimits& limits)
    : dp_slots_(limits.sequences), step_tokens_(limits.step_tokens) {
  for (int dp_group = 0; dp_group < limits.dp_groups; ++dp_group) dp_groups_.emplace_back(limits);
}

/// Those that want least go first, and each is offered an equal share of what is left. So no prompt
/// holds up another DP group's streams, and a lone one gets the whole step.
std::vector<std::optional<StepPlan>> DpSchedulers::plan_each() {
  std::vector<std::pair<int32_t, size_t>> turns;
  turns.reserve(dp_groups_.size());
  for (size_t index = 0; index < dp_groups_.size(); ++index) {
    turns.emplace_back(dp_groups_[index].demand(), index);
  }
  std::ranges::sort(turns);
  std::vector<std::optional<StepPlan>> plans(dp_groups_.size());
  int32_t rows = step_tokens_;
  auto rivals = static_cast<int32_t>(turns.size());
  for (const auto& [demand, index] : turns) {
    std::optional<StepPlan>& plan = plans[index] = dp_groups_[index].plan(rows / rivals--);
    if (!plan) continue;
    for (const SequenceStep& step : plan->sequences)
      rows -= static_cast<int32_t>(step.tokens.size());
  }
  return plans;
}

std::optional<StepPlan> DpSchedulers::plan() {
  std::vector<std::optional<StepPlan>> plans = plan_each();
  StepPlan joined;
  std::vector<Part> parts;
  for (int dp_group = 0; dp_group < std::ssize(dp_groups_); ++dp_group) {
    std::optional<StepPlan>& plan = plans[dp_group];
    if (!plan) continue;
    parts.push_back({dp_group, plan->step, plan->sequences.size()});
    for (SequenceStep& sequence : plan->sequences) {
      sequence.dp_group = dp_group;
      sequence.slot += dp_group * dp_slots_;
      joined.sequences.push_back(std::move(sequence));
    }
  }
  if (parts.empty()) return std::nullopt;
  joined.step = next_step_++;
  in_flight_.push_back(std::move(parts));
  return joined;
}

std::vector<SequenceEvent> DpSchedulers::commit(StepResult result) {
  std::vector<SequenceEvent> events;
  size_t next = 0;
  for (const Part& part : in_flight_.at(0)) {
    StepResult own{
        .step = part.step, .seconds = result.seconds, .drafting_seconds = result.drafting_seconds};
    while (own.tokens.size() < part.sequences) {
      if (!result.drafts.empty()) own.drafts.push_back(result.drafts.at(next));
      own.tokens.push_back(std::move(result.tokens.at(next++)));
    }
    const std::vector<SequenceEvent> more = dp_groups_[part.dp_group].commit(own);
    events.insert(events.end(), more.begin(), more.end());
  }
  in_flight_.pop_front();
  return events;
}

std::vector<MaskedRows> DpSchedulers::masked_rows() const {
  std::vector<MaskedRows> rows;
  for (const Part& part : in_flight_.back()) {
    const std::vector<MaskedRows> more = dp_groups_[part.dp_group].masked_rows();
    rows.insert(rows.end(), more.begin(), more.end());
  }
  return rows;
}

bool DpSchedulers::idle() const { return std::ranges::all_of(dp_groups_, &Scheduler::idle); }

SchedulerCounts DpSchedulers::counts() const {
  SchedulerCounts counts;
  for (const Scheduler& dp_group : dp_groups_) counts += dp_group.counts();
  counts.steps = next_step_;
  return counts;
}

}  // namespace tandem
