#pragma once

#include <cstdint>

namespace tandem::emulator {

/// What the process has asked of the stand-ins. Work counts when the host enqueues or captures it,
/// and not again when a graph replays it.
struct Tally {
  int64_t launches = 0;         // kernels, fills and cuBLAS products
  int64_t urgent_launches = 0;  // on a stream of high priority, and not among those
  int64_t cublas_multiply_adds = 0;
  int64_t collectives = 0;
  double wire_bytes = 0;  // that a rank sends for those, on average, if they go round a ring
  int64_t copies = 0;
  int64_t copied_bytes = 0;
  int64_t graph_launches = 0;
  int64_t allocations = 0;        // and releases, of device or pinned memory
  int64_t waits = 0;              // calls that block until work is done, even if there was none
  int64_t most_shared_bytes = 0;  // dynamic, of one block
};

/// What kernels did as they ran. Each thread counts.
struct KernelWork {
  int64_t multiply_adds = 0;  // on tensor cores
  int64_t barriers = 0;
  int64_t warp_collectives = 0;  // shuffles, votes and __syncwarp
  int64_t fetched_bytes = 0;     // by cp.async
  int64_t fetching_blocks = 0;   // that fetched any of those
  int64_t prefetched_bytes = 0;

  bool operator==(const KernelWork&) const = default;
};

/// The counts since the last call.
Tally take_tally();
KernelWork take_kernel_work();

}  // namespace tandem::emulator
