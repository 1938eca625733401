#pragma once

// Reductions in a fixed order, so that equal inputs give equal bits on every rank. Every thread of
// the warp or block must make the call, and every one receives the result.

#include <algorithm>
#include <cstdint>

#include "core/range.hpp"
#include "kernels/cuda/launch.cuh"

namespace tandem::cuda {

inline constexpr int kWarpSize = 32;

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ unsigned long long operator()(unsigned long long a, unsigned long long b) const {
    return a > b ? a : b;
  }
};

template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffff'ffffU, value, distance));
  }
  return value;
}

/// Also a barrier. The block is one-dimensional, and of whole warps.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarpSize];
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    value = combine(value, of_warp[warp]);
  }
  __syncthreads();  // the next call writes `of_warp` again
  return value;
}

/// Whole warps, at most `limit` threads, that share `count` values at about `each` a thread.
inline unsigned block_size_for(int64_t count, int each, int limit) {
  return std::clamp<int64_t>(round_up(ceil_div(count, each), kWarpSize), kWarpSize, limit);
}

}  // namespace tandem::cuda
