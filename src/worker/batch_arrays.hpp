#pragma once

// The arrays of a Batch lie in one block. Staging and device memory lay them out alike, and only as
// long as the step needs, so that it takes one small copy.

#include <algorithm>
#include <cstddef>

#include "scheduler/step.hpp"

namespace tandem {

/// A step's sequences in the order of their rows, which is by DP group. Null stands for padding.
struct Lineup {
  std::vector<const SequenceStep*> sequences;
  Range own;  // those of this rank's DP group
};

/// Pads each of `dp_groups` to `bucket` sequences, if it has fewer.
Lineup line_up(const StepPlan& plan, int32_t dp_groups, int32_t own_dp_group, int32_t bucket);

/// The size of a block that holds any step.
size_t batch_block_bytes(const SchedulerLimits& limits);

struct FilledBatch {
  Batch batch;
  DpBatch dp_group;
  size_t bytes;   // from the start of the block
  int32_t masks;  // that its rows wait for
};

/// By slot. Plans carry only what changes.
using PageTables = std::vector<std::vector<int32_t>>;

/// Writes a step to the block `host`, and describes it as it will be once copied to the block
/// `device`.
FilledBatch fill_batch(const Lineup& lineup, const PageTables& pages, std::byte* host,
                       std::byte* device);

/// The most rows in a step, sequences, and logit rows at a time, in all DP groups together.
inline int32_t max_rows(const SchedulerLimits& limits) {
  return limits.dp_groups * limits.step_tokens;
}
inline int32_t max_slots(const SchedulerLimits& limits) {
  return limits.dp_groups * limits.sequences;
}
inline int32_t max_logit_rows(const SchedulerLimits& limits) {
  return limits.dp_groups * std::min(limits.sequences + limits.draft_tokens, limits.step_tokens);
}

}  // namespace tandem
