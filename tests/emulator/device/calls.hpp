#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

// What code compiled with the prelude calls in the emulator.

namespace tandem::emulator {

/// A kernel with a copy of its arguments.
struct KernelCall {
  const void* kernel;
  void (*run)(const void* closure);
  const void* closure;
  size_t closure_bytes;
};

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, const KernelCall& call);

/// Where an intrinsic is called. As a default argument, it takes the caller's line.
struct Site {
  const char* file;
  int line;

  static constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

/// Waits for the whole block, and returns how many of its threads passed true.
int block_barrier(bool vote, Site site);

enum class WarpOp { kSync, kShuffle, kBallot, kMatch };

/// Waits for the lanes in `mask`, and returns this lane's result. A shuffle reads `value` from
/// `source_lane`.
uint64_t warp_collective(WarpOp op, unsigned mask, uint64_t value, unsigned source_lane, Site site);

/// This thread's place in its warp.
[[gnu::const]] unsigned lane_index();

void check_atomic(const void* address, size_t bytes);

}  // namespace tandem::emulator
