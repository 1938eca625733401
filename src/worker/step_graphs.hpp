#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "backend/backend.hpp"
#include "scheduler/step.hpp"

namespace tandem {

/// The rows that each lane of a decode step is padded to, so that a few graphs serve every batch.
/// Nothing for any other step. It depends on the plan alone, so all ranks agree.
std::optional<int32_t> bucket_for(const StepPlan& plan, const SchedulerLimits& limits);

struct StepKind {
  int32_t bucket;
  bool whole_rows;
  Leg leg;
};

/// A graph for each kind of decode step, made when that kind comes for the second time. By then
/// cuBLAS and NCCL have set themselves up for it, and start-up has paid for none.
class StepGraphs {
 public:
  explicit StepGraphs(Backend& backend) : backend_(backend) {}

  /// Has the effect of `enqueue`, whose calls must depend only on `kind`.
  void run(StepKind kind, const std::function<void()>& enqueue);

  uint64_t replays() const { return replays_; }

 private:
  Backend& backend_;
  /// By kind; null after its first run.
  std::map<std::tuple<int32_t, bool, Leg>, std::unique_ptr<Graph>> graphs_;
  uint64_t replays_ = 0;
};

}  // namespace tandem
