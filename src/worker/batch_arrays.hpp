#pragma once

// The arrays of a Batch lie in one block. Staging and device memory lay them out alike, and only as
// long as the step needs, so that it takes one small copy.

#include <cstddef>

#include "scheduler/step.hpp"

namespace tandem {

/// The size of a block that holds any step.
size_t batch_block_bytes(const SchedulerLimits& limits);

struct FilledBatch {
  Batch batch;
  size_t bytes;  // from the start of the block
};

/// Writes `plan` and then `padding` sequences to the block `host`, and describes them as they will
/// be once copied to the block `device`.
FilledBatch fill_batch(const StepPlan& plan, int32_t padding, std::byte* host, std::byte* device);

/// The most rows that a step samples.
inline int32_t max_logit_rows(const SchedulerLimits& limits) {
  return limits.sequences < limits.step_tokens ? limits.sequences : limits.step_tokens;
}

}  // namespace tandem
