#pragma once

// The arrays of a Batch lie in one block. Staging and device memory lay them out alike, and only as
// long as the step needs, so that it takes one small copy.

#include <algorithm>
#include <cstddef>
#include <span>

#include "scheduler/step.hpp"

namespace tandem {

/// A step's sequences in the order of their rows, which is by lane. Null stands for padding.
struct Lineup {
  std::vector<const SequenceStep*> sequences;
  Range own;  // those of this rank's lane
};

/// Pads each of `lanes` to `bucket` sequences, if it has fewer.
Lineup line_up(const StepPlan& plan, int32_t lanes, int32_t own_lane, int32_t bucket);

/// The size of a block that holds any step.
size_t batch_block_bytes(const SchedulerLimits& limits);

struct FilledBatch {
  Batch batch;
  LaneBatch lane;
  size_t bytes;  // from the start of the block
};

/// Writes a step to the block `host`, and describes it as it will be once copied to the block
/// `device`.
FilledBatch fill_batch(const Lineup& lineup, std::byte* host, std::byte* device);

/// The most rows in a step, and the most that it samples, in all lanes together.
inline int32_t max_rows(const SchedulerLimits& limits) { return limits.lanes * limits.step_tokens; }
inline int32_t max_logit_rows(const SchedulerLimits& limits) {
  return limits.lanes * std::min(limits.sequences + limits.draft_tokens, limits.step_tokens);
}

}  // namespace tandem
