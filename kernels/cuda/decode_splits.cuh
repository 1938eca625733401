#pragma once

// How the contexts of a step's sequences of few rows are cut into splits of about equal length.
// Every warp works this out from the lengths in device memory, so one grid suits any batch, and a
// long context among short ones gets the blocks that it needs.
//
// A block takes one split for one *band*: 16 of a sequence's queries of one KV head, numbered as in
// QueryTile.

#include "kernels/cuda/multiprocessors.hpp"
#include "kernels/cuda/query_tile.cuh"
#include "kernels/cuda/tiles.cuh"

namespace tandem::cuda::decode {

using Band = QueryTile<kSquare>;

/// The splits of one sequence. One that is not cut counts one.
struct Splits {
  int count;
  int first_partial;  // where their partial results begin, if there are several: [count, bands]
};

struct Split {
  int sequence;  // negative if the block is left over
  int index;     // among the sequence's splits
  int band;
  Splits all;
};

/// For `group` queries in each row. The prefill kernels take a sequence that has none.
__device__ inline int bands_of(const BatchSequence& sequence, int group) {
  return splits_context(sequence) ? (sequence.rows * group + kSquare - 1) / kSquare : 0;
}

/// Aiming at `target` blocks in all adds fewer than `target` to the one that each band has.
inline int most_splits(const Batch& batch, int group, int target) {
  const int64_t rows = std::min(batch.row_count, batch.sequence_count * kMostSplitRows);
  const int64_t bands =
      std::min(rows * ceil_div(group, kSquare),
               (rows * group + int64_t{kSquare - 1} * batch.sequence_count) / kSquare);
  return static_cast<int>(bands) + target - 1;
}

/// A band with n extra splits has n + 1 partial results, and is given room for 2n.
constexpr int partials_for(int extra_splits) { return 2 * extra_splits; }

/// Zero for padding, which therefore never changes how the others are cut.
__device__ inline int pages_to_decode(const BatchSequence& sequence) {
  return sequence.is_padding() ? 0 : (sequence.start + sequence.rows - 1) / kPageTokens + 1;
}

/// The most pages in a split: a multiple of `kPageStep`.
template <int kPageStep>
__device__ int longest_split(const Batch& batch, int group, int target) {
  int total = 0;
  int most_bands = 1;
  for (int i = this_lane(); i < batch.sequence_count; i += kWarpSize) {
    const int bands = bands_of(batch.sequences[i], group);
    total += bands * pages_to_decode(batch.sequences[i]);
    most_bands = max(most_bands, bands);
  }
  total = warp_reduce(total, [](int a, int b) { return a + b; });
  most_bands = warp_reduce(most_bands, [](int a, int b) { return max(a, b); });
  // A sequence's blocks are a multiple of its bands, and a few too many would take a second wave.
  const int blocks = max(target - target % most_bands, 1);
  return (max(total - 1, 0) / (blocks * kPageStep) + 1) * kPageStep;
}

/// The work of the block with that `number`. The bands of a split are neighbours, as they read the
/// same pages.
template <int kPageStep>
__device__ Split find_split(const Batch& batch, int group, int target, int number) {
  const int longest = longest_split<kPageStep>(batch, group, target);
  int blocks_before = 0;
  int bands_before = 0;
  for (int first = 0; first < batch.sequence_count; first += kWarpSize) {
    const int i = first + this_lane();
    const bool exists = i < batch.sequence_count;
    const int own_bands = exists ? bands_of(batch.sequences[i], group) : 0;
    const int own = exists ? max(pages_to_decode(batch.sequences[i]) - 1, 0) / longest + 1 : 0;
    const int blocks_end = blocks_before + warp_prefix_sum(own * own_bands);
    const int bands_end = bands_before + warp_prefix_sum(own_bands);
    if (const unsigned reached = __ballot_sync(kWholeWarp, number < blocks_end); reached != 0) {
      const int owner = __ffs(static_cast<int>(reached)) - 1;
      const int count = __shfl_sync(kWholeWarp, own, owner);
      const int bands = __shfl_sync(kWholeWarp, own_bands, owner);
      const int begin = __shfl_sync(kWholeWarp, blocks_end, owner) - count * bands;
      const int extra = begin - (__shfl_sync(kWholeWarp, bands_end, owner) - bands);
      return {first + owner,
              (number - begin) / bands,
              (number - begin) % bands,
              {count, partials_for(extra)}};
    }
    blocks_before = __shfl_sync(kWholeWarp, blocks_end, kWarpSize - 1);
    bands_before = __shfl_sync(kWholeWarp, bands_end, kWarpSize - 1);
  }
  return {-1, 0, 0, {}};
}

}  // namespace tandem::cuda::decode
