#pragma once

// A ring of stages in shared memory, which asynchronous copies fill ahead of the GEMMs. Its
// length suits the card, and is an argument so that each kernel is compiled once.

#include "kernels/cuda/ptx.cuh"

namespace tandem::cuda {

inline constexpr int kMostStages = 4;

/// step % stages, without a division.
__device__ inline unsigned stage_of(unsigned step, int stages) {
  return stages == 3 ? step % 3 : step & (stages - 1);
}

/// ptx::wait_for_copies, for fewer than kMostStages `pending` groups.
__device__ inline void wait_for_copies(int pending) {
  switch (pending) {
    case 0:
      return ptx::wait_for_copies<0>();
    case 1:
      return ptx::wait_for_copies<1>();
    case 2:
      return ptx::wait_for_copies<2>();
    default:
      return ptx::wait_for_copies<kMostStages - 1>();
  }
}

}  // namespace tandem::cuda
