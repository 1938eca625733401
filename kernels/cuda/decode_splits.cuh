#pragma once

// How the contexts of a step's decodes are cut into splits of about equal length. Every warp works
// this out from the lengths in device memory, so one grid suits any batch, and a long context
// among short ones gets the blocks that it needs.

#include "kernels/cuda/multiprocessors.hpp"
#include "kernels/cuda/tiles.cuh"

namespace tandem::cuda::decode {

/// The splits of one sequence. One that is not cut, or is no decode, counts one.
struct Splits {
  int count;
  int first_partial;  // where their partial results begin, if there are several
};

struct Split {
  int sequence;  // negative if the block is left over
  int index;     // among the sequence's splits
  Splits all;
};

/// Aiming at `target` splits in all adds fewer than `target` to the one that each sequence has.
constexpr int most_splits(int sequences, int target) { return sequences + target - 1; }

/// A sequence with n extra splits has n + 1 partial results, and is given room for 2n.
constexpr int partials_for(int extra_splits) { return 2 * extra_splits; }

/// Zero for padding and for a prefill, which therefore never change how the others are cut.
__device__ inline int pages_to_decode(const BatchSequence& sequence) {
  const int pages = sequence.start / kPageTokens + 1;
  return sequence.rows == 1 && !sequence.is_padding() ? pages : 0;
}

/// The batch's split with that `number`. The longest allowed is a multiple of `kPageStep` pages.
template <int kPageStep>
__device__ Split find_split(const Batch& batch, int target, int number) {
  int total = 0;
  for (int i = this_lane(); i < batch.sequence_count; i += kWarpSize) {
    total += pages_to_decode(batch.sequences[i]);
  }
  total = warp_reduce(total, [](int a, int b) { return a + b; });
  const int longest = (max(total - 1, 0) / (target * kPageStep) + 1) * kPageStep;

  int before = 0;
  for (int first = 0; first < batch.sequence_count; first += kWarpSize) {
    const int i = first + this_lane();
    const int own = i < batch.sequence_count
                        ? max(pages_to_decode(batch.sequences[i]) - 1, 0) / longest + 1
                        : 0;
    const int end = before + warp_prefix_sum(own);
    if (const unsigned reached = __ballot_sync(kWholeWarp, number < end); reached != 0) {
      const int owner = __ffs(static_cast<int>(reached)) - 1;
      const int sequence = first + owner;
      const int count = __shfl_sync(kWholeWarp, own, owner);
      const int begin = __shfl_sync(kWholeWarp, end, owner) - count;
      return {sequence, number - begin, {count, partials_for(begin - sequence)}};
    }
    before = __shfl_sync(kWholeWarp, end, kWarpSize - 1);
  }
  return {-1, 0, {}};
}

}  // namespace tandem::cuda::decode
