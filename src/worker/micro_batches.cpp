#include "worker/micro_batches.hpp"

#include <algorithm>

namespace tandem {

MicroBatches::MicroBatch::MicroBatch(const Batch& whole, Range rows)
    : rows(rows), dp_group{{0, rows.size()}, whole} {
  for (auto row = static_cast<int32_t>(rows.begin); row < rows.end;) {
    BatchSequence part = whole.sequences[whole.sequence_of_row[row]];
    part.start = part.position_of(row);
    part.rows = std::min(part.first_row + part.rows, static_cast<int32_t>(rows.end)) - row;
    part.first_row = static_cast<int32_t>(sequence_of_row.size());
    sequence_of_row.insert(sequence_of_row.end(), part.rows,
                           static_cast<int32_t>(sequences.size()));
    sequences.push_back(part);
    row += part.rows;
  }
  Batch& batch = dp_group.batch;
  batch.row_count = static_cast<int32_t>(rows.size());
  batch.sequence_count = static_cast<int32_t>(sequences.size());
  batch.logit_count = 0;
  batch.tokens += rows.begin;
  batch.sequence_of_row = sequence_of_row.data();
  batch.sequences = sequences.data();
}

/// What lasts only for a sublayer shares its memory with the other micro-batch.
Pass MicroBatches::MicroBatch::pass_within(const Pass& whole) const {
  return {.backend = whole.backend,
          .group = whole.group,
          .batch = dp_group.batch,
          .dp_group = dp_group,
          .sampler = whole.sampler,
          .residual = whole.residual.slice_rows(rows),
          .partial = whole.partial.slice_rows(rows),
          .normed = whole.normed.slice_rows(rows),
          .scratch = whole.scratch.first_rows(rows.size()),
          .router_logits = whole.router_logits.first_rows(rows.size()),
          .choices = whole.choices};
}

MicroBatches::MicroBatches(const Pass& whole)
    : first_(whole.batch, {0, whole.batch.row_count / 2}),
      second_(whole.batch, {first_.rows.end, whole.batch.row_count}),
      passes_{first_.pass_within(whole), second_.pass_within(whole)} {}

}  // namespace tandem
