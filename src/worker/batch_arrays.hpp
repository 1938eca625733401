#pragma once

#include "base/arena.hpp"
#include "scheduler/step.hpp"

namespace tandem {

/// The arrays of a Batch, in one block. Staging and device memory lay them out alike, so that a
/// step needs one copy.
class BatchArrays {
 public:
  BatchArrays(Arena& arena, const SchedulerLimits& limits);

  void* block() const { return sequences_; }

  struct Filled {
    Batch batch;
    size_t bytes;  // from the start of the block
  };
  /// Writes `plan` to these host arrays, and describes it as it will be once copied to `device`.
  Filled fill(const StepPlan& plan, const BatchArrays& device) const;

 private:
  BatchSequence* sequences_;
  int32_t* tokens_;
  int32_t* sequence_of_row_;
  int32_t* logit_rows_;
  /// Pages, biases and skipped tokens share this last array, so that only what is used is copied.
  int32_t* lists_;
};

/// The most rows that a step samples.
inline int32_t max_logit_rows(const SchedulerLimits& limits) {
  return limits.sequences < limits.step_tokens ? limits.sequences : limits.step_tokens;
}

}  // namespace tandem
