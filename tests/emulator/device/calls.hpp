#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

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

enum class WarpOp { kSync, kShuffle, kBallot, kMatch, kMatrix };

/// Waits for the lanes in `mask`, and returns this lane's result. A shuffle reads `value` from
/// `source_lane`.
uint64_t warp_collective(WarpOp op, unsigned mask, uint64_t value, unsigned source_lane, Site site);

/// This thread's place in its warp.
[[gnu::const]] unsigned lane_index();

void check_atomic(const void* address, size_t bytes);

// The instructions behind ptx_twins.hpp.

void multiply_matrices(cudaDataType type, float (&sum)[4], const uint32_t (&a)[4], uint32_t b0,
                       uint32_t b1, Site site);
uint32_t multiply_pairs(cudaDataType type, uint32_t a, uint32_t b);
void load_matrices(uint32_t (&to)[4], const void* row, bool transposed, Site site);
void start_copy(void* to, const void* from, size_t bytes, bool wanted);
void commit_copies();
void wait_for_copies(int pending);
void check_prefetch(const void* address, size_t bytes);
void let_next_kernel_start();
void wait_for_earlier_kernels();
uint64_t global_time();

}  // namespace tandem::emulator
