#pragma once

#include <map>
#include <optional>
#include <vector>

#include "backend/backend.hpp"
#include "comm/control.hpp"
#include "core/reporter.hpp"
#include "scheduler/step.hpp"

namespace tandem {

/// All that a graph's calls depend on. It follows from the plan alone, so all ranks agree.
struct StepKind {
  enum class Part : uint8_t { kWhole, kForward, kSample };

  int32_t sequences = 0;  // of each DP group, with padding; 0 if no graph is to serve the step
  int32_t query_length = 1;
  bool whole_rows = false;
  Part part = Part::kWhole;

  auto operator<=>(const StepKind&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// Graphs serve steps in which each sequence has as many rows as the others, all of them logit
/// rows. Those of one row are padded, so that a few graphs serve every batch.
StepKind kind_of(const StepPlan& plan, const SchedulerLimits& limits);

/// A graph for each kind of decode step, made when that kind comes for the second time. By then
/// cuBLAS and NCCL have set themselves up for it, and start-up has paid for none.
///
/// Graphs take device memory that no plan counts, so they have a budget. Once it is spent or a
/// capture fails, kinds that have no graph yet run eagerly.
class StepGraphs {
 public:
  /// `group` are the ranks whose collectives meet in the graphs, and that so must decide alike.
  StepGraphs(Backend& backend, Control& control, std::vector<int> group, Reporter reporter)
      : backend_(backend),
        control_(control),
        group_(std::move(group)),
        reporter_(std::move(reporter)) {}

  /// Has the effect of `enqueue`, whose calls must depend only on `kind`.
  void run(StepKind kind, const std::function<void()>& enqueue);

  uint64_t replays() const { return replays_; }

 private:
  /// From the worst.
  enum class Outcome : uint8_t { kDropped, kKeptAsTheLast, kKept };

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue);

  Backend& backend_;
  Control& control_;
  std::vector<int> group_;
  Reporter reporter_;
  bool capturing_ = true;
  std::optional<size_t> budget_;
  size_t spent_ = 0;
  /// By kind; null until it is captured.
  std::map<StepKind, std::unique_ptr<Graph>> graphs_;
  uint64_t replays_ = 0;
};

}  // namespace tandem
