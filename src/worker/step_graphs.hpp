#pragma once

#include <map>
#include <optional>
#include <vector>

#include "backend/backend.hpp"
#include "comm/control.hpp"
#include "core/reporter.hpp"
#include "worker/batch_arrays.hpp"
#include "worker/sharded_sampler.hpp"

namespace tandem {

/// All that a graph's calls depend on. It follows from the plan alone, so all ranks agree.
struct StepKind {
  enum class Part : uint8_t { kWhole, kForward, kSample, kFirstDraft, kNextDraft };

  Bucket bucket;  // with no rows if no graph is to serve it
  SampledFrom sampled_from = SampledFrom::kCandidates;
  Part part = Part::kWhole;

  auto operator<=>(const StepKind&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// Graphs serve batches in which no sequence has more rows than drafts can give it. Those are
/// padded, so that a few graphs serve them all. In the target's, every row must be a logit row.
Bucket bucket_of(std::span<const BatchEntry> entries, BatchRole role,
                 const SchedulerLimits& limits);

/// A graph for each kind of decode step, made when that kind comes for the second time. By then
/// cuBLAS and NCCL have set themselves up for it, and start-up has paid for none.
///
/// Graphs take device memory that no plan counts, so they have a budget. Once it is spent or a
/// capture fails, kinds that have no graph yet run eagerly.
class StepGraphs {
 public:
  /// `group` are the ranks whose collectives meet in the graphs, and that so must decide alike.
  /// An `eager` one makes none.
  StepGraphs(Backend& backend, Control& control, std::vector<int> group, bool eager,
             Reporter reporter)
      : backend_(backend),
        control_(control),
        group_(std::move(group)),
        reporter_(std::move(reporter)),
        capturing_(!eager) {}

  /// Has the effect of `enqueue`, whose calls must depend only on `kind`. Returns false if it also
  /// set something up, so that later runs will be quicker.
  bool run(StepKind kind, const std::function<void()>& enqueue);

  uint64_t replays() const { return replays_; }

 private:
  /// From the worst.
  enum class Outcome : uint8_t { kDropped, kKeptAsTheLast, kKept };

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue);

  Backend& backend_;
  Control& control_;
  std::vector<int> group_;
  Reporter reporter_;
  bool capturing_;
  std::optional<size_t> budget_;
  size_t spent_ = 0;
  /// By kind; null until it is captured.
  std::map<StepKind, std::unique_ptr<Graph>> graphs_;
  uint64_t replays_ = 0;
};

}  // namespace tandem
