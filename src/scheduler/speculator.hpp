#pragma once

#include <span>

#include "scheduler/sequence.hpp"

namespace tandem {

/// The scheduler's part of speculation. A step verifies the drafts that the one before it made, and
/// ends by making the next. The drafts themselves come from the workers.
class Speculator {
 public:
  /// A sequence's part of a plan.
  struct Part {
    Sequence& sequence;
    SequenceStep& step;
  };

  explicit Speculator(const SchedulerLimits& limits);

  /// Adds drafts to a plan of `rows`, in the `spare_rows` that it has left and the pages that are
  /// available. Returns the drafter's work.
  DraftPolicy::Passes plan(std::span<const Part> parts, int32_t rows, int32_t spare_rows,
                           PagePool& pages);

  /// With each sequence's result, once its `tokens` are committed. `offered` is whether drafts had
  /// been made for that step, and `drafted` whether it made any.
  void land(Sequence& sequence, std::span<const SampledToken> tokens, const Drafts& made,
            bool offered, bool drafted, PagePool& pages);
  void measure(const StepResult& result, int32_t rows, DraftPolicy::Passes passes);

 private:
  double usual_chance(const Sequence& sequence) const;
  DraftOffer offer_to_verify(const Sequence& sequence) const;
  void add_drafts(std::span<const Part> decodes, int32_t rows, int32_t spare_rows,
                  PagePool& pages) const;
  void request_drafts(std::span<const Part> decodes, PagePool& pages) const;
  DraftPolicy::Passes passes_of(std::span<const Part> parts) const;

  DraftSettings settings_;
  int32_t step_tokens_;
  DraftPolicy policy_;
  /// Of all sequences, which is where a new one starts from.
  Acceptance acceptance_{/*window=*/200, /*prior_weight=*/16};
  bool learnt_ = false;  // in the step that is being committed
};

}  // namespace tandem
