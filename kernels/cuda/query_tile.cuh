#pragma once

// A query is one head of one row. Those of a sequence and a KV head are numbered row by row and
// cut into tiles, so any group size fills the tensor cores and shares each load of a key.

#include "kernels/cuda/values.cuh"

namespace tandem::cuda {

inline constexpr int kMostSplitRows = 64;

/// Whether a sequence has too few rows to fill a card, so that the decode kernels split its
/// context: one with drafts, or a short follow-up on a long prefix.
__device__ inline bool splits_context(const BatchSequence& sequence) {
  return sequence.rows <= 1 + kMaxDraftTokens ||
         (sequence.rows <= kMostSplitRows && sequence.start / kPageTokens >= sequence.rows);
}

// What the host can tell of that from a batch's counts.

inline bool may_have_prefills(const Batch& batch) {
  return batch.row_count > batch.sequence_count + kMaxDraftTokens;
}
inline bool may_have_splits(const Batch& batch) {
  return batch.sequence_count > 1 || batch.row_count <= kMostSplitRows;
}

/// The queries of one block.
template <int kQueries>
struct QueryTile {
  /// The numbers that `of_prefill` takes, some of which name no work.
  static constexpr int count_in(const Batch& batch, int group) {
    return first_tile(batch.sequence_count, batch.row_count, group);
  }

  /// The tile of `sequence` that begins with its query `first`.
  __device__ static QueryTile of_sequence(const Batch& batch, const BatchSequence& sequence,
                                          int first, int first_head, int group) {
    return {first_head,     group, batch.pages + sequence.first_page,           sequence.first_row,
            sequence.start, first, min(sequence.rows * group - first, kQueries)};
  }

  /// The batch's tile with that `number`. It is empty if its sequence's context is split, or if
  /// that has more than `most_rows`.
  __device__ static QueryTile of_prefill(const Batch& batch, int number, int first_head, int group,
                                         int most_rows = INT32_MAX) {
    int index = 0;
    for (int end = batch.sequence_count; end - index > 1;) {
      const int middle = (index + end) / 2;
      if (first_tile(middle, batch.sequences[middle].first_row, group) <= number) {
        index = middle;
      } else {
        end = middle;
      }
    }
    const BatchSequence& sequence = batch.sequences[index];
    const int first = (number - first_tile(index, sequence.first_row, group)) * kQueries;
    QueryTile tile = of_sequence(batch, sequence, first, first_head, group);
    if (splits_context(sequence) || sequence.rows > most_rows) tile.count = 0;
    return tile;
  }

  /// Tiles are numbered so that no prefix sum is needed: sequence `index` starts at this number,
  /// which leaves at most one unused before the next.
  static constexpr int first_tile(int index, int first_row, int group) {
    return first_row * group / kQueries + index;
  }

  /// The tokens that a query sees. The tile's unused places repeat its last query.
  __device__ int length_of(int query) const {
    return start + (first + min(query, count - 1)) / group + 1;
  }

  /// Where a query begins in `rows`, whose heads have `dim` values.
  template <typename T>
  __device__ T* head_in(const Rows<T>& rows, int dim, int query) const {
    const int number = first + min(query, count - 1);
    return rows[first_row + number / group] + (first_head + number % group) * dim;
  }

  int first_head;
  int group;
  const int32_t* pages;
  int first_row;  // of the sequence
  int start;      // of the sequence
  int first;      // among the sequence's queries
  int count;      // not positive if the block has no work
};

}  // namespace tandem::cuda
