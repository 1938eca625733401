#pragma once

// Exact selection from a row of any length by one block, without sorting the row. Every thread of
// the block makes each call with the same arguments, and receives the same result.

#include <cstdint>

#include "core/sampling.hpp"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/values.cuh"

namespace tandem::cuda {

inline constexpr int kMaxSelectThreads = 512;

/// Whether `a` is listed before `b`: the higher value, or on a tie the lower id.
__device__ inline bool precedes(RankedToken a, RankedToken b) {
  return a.value > b.value || (a.value == b.value && a.id < b.id);
}

/// Calls visit(i, load(i)) for this thread's share of [0, count). A lone block is bound by memory
/// latency, so several loads start before any result is used.
template <typename Load, typename Visit>
__device__ void for_my_share(int count, Load load, Visit visit) {
  constexpr int kInFlight = 8;
  const auto step = static_cast<int>(blockDim.x);
#pragma unroll 1
  for (auto first = static_cast<int>(threadIdx.x); first < count; first += kInFlight * step) {
    decltype(load(0)) loaded[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) loaded[n] = load(min(first + n * step, count - 1));
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * step < count) visit(first + n * step, loaded[n]);
    }
  }
}

struct Cut {
  uint32_t key;
  float above;  // the weight of the entries with a greater key
  float at;     // and of those with this one
};

inline constexpr int kDigitBits = 4;
inline constexpr int kDigits = 1 << kDigitBits;

/// Each thread has bins of its own, which are then added in order: atomics would add floats in an
/// order that differs between ranks. The odd row length spreads that sum over the banks.
struct SelectWorkspace {
  float bins[kDigits][kMaxSelectThreads + 1];
  float totals[kDigits];
  RankedToken found[kMaxCandidates];
  int found_count;
};

/// The lowest key of an entry for which the strictly greater keys weigh less than `limit`, or else
/// the highest key. Entries that weigh nothing do not count. It fixes one digit in each pass.
template <typename KeyOf, typename WeightOf>
__device__ Cut find_cut(SelectWorkspace& shared, int count, KeyOf key_of, WeightOf weight_of,
                        float limit) {
  const unsigned thread = threadIdx.x;
  Cut cut{0, 0, 0};
  uint32_t known = 0;  // masks the digits of cut.key that are fixed
#pragma unroll 1
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    for (auto& bin : shared.bins) bin[thread] = 0;
    for_my_share(count, key_of, [&](int i, uint32_t key) {
      if ((key & known) == cut.key) shared.bins[(key >> shift) % kDigits][thread] += weight_of(i);
    });
    __syncthreads();
    if (thread < kDigits) {
      float parts[4] = {};  // separate, so that an addition need not wait for the one before
#pragma unroll 4
      for (unsigned other = 0; other < blockDim.x; other += 4) {
#pragma unroll
        for (unsigned i = 0; i < 4; ++i) parts[i] += shared.bins[thread][other + i];
      }
      shared.totals[thread] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
    __syncthreads();

    uint32_t chosen = 0;
    float above = cut.above;
    for (int digit = kDigits - 1; digit >= 0; --digit) {
      const float total = shared.totals[digit];
      if (total == 0) continue;
      chosen = digit;
      cut.above = above;
      cut.at = total;
      above += total;
      if (above >= limit) break;
    }
    cut.key |= chosen << shift;
    known |= uint32_t{kDigits - 1} << shift;
  }
  return cut;
}

/// Finds the `wanted` highest scores of `entries`, and then those that tie with the last of them,
/// lowest index first, up to `capacity` in all. Some thread calls emit(place, index) for each,
/// where place 0 is the best. Returns their number. 0 < wanted <= capacity <= kMaxCandidates.
template <typename Entries, typename Emit>
__device__ int select_best(SelectWorkspace& shared, const Entries& entries, int wanted,
                           int capacity, Emit emit) {
  if (threadIdx.x == 0) shared.found_count = 0;
  const int count = entries.count;
  const auto key_of = [&](int i) { return entries.has(i) ? order_key(entries.score(i)) : 0U; };
  const auto one = [&](int i) { return entries.has(i) ? 1.0F : 0.0F; };
  const Cut cut = find_cut(shared, count, key_of, one, static_cast<float>(wanted));

  int last_tie = count;
  const float room = static_cast<float>(capacity) - cut.above;
  if (cut.at > room) {
    const Cut by_index = find_cut(
        shared, count, [](int i) { return ~static_cast<uint32_t>(i); },
        [&](int i) { return key_of(i) == cut.key ? 1.0F : 0.0F; }, room);
    last_tie = static_cast<int>(~by_index.key);
  }

  for_my_share(count, key_of, [&](int i, uint32_t key) {
    if (key > cut.key || (key == cut.key && i <= last_tie)) {
      shared.found[atomicAdd(&shared.found_count, 1)] = {i, entries.score(i)};
    }
  });
  __syncthreads();

  const int found = shared.found_count;
  for (auto i = static_cast<int>(threadIdx.x); i < found; i += static_cast<int>(blockDim.x)) {
    int place = 0;
    for (int other = 0; other < found; ++other) {
      place += precedes(shared.found[other], shared.found[i]) ? 1 : 0;
    }
    emit(place, shared.found[i].id);
  }
  __syncthreads();  // the next call fills `found` again
  return found;
}

}  // namespace tandem::cuda
