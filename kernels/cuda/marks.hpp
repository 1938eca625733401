#pragma once

// The marks behind Timeline.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "health/device_progress.hpp"

namespace tandem::cuda {

inline constexpr int kActivityBits = 3;
inline constexpr int kPeerBits = 17;
inline constexpr uint64_t kActivityMask = (1 << kActivityBits) - 1;

/// In device memory, and zero at first.
struct MarkCounts {
  uint64_t marks;
  uint64_t steps;
};

/// In pinned host memory. A mark fills each word with one store, so the host reads none torn.
struct MarkBoard {
  /// Two steps of the deepest model: up to eight marks a layer.
  static constexpr uint64_t kStamps = 1 << 17;

  uint64_t latest;           // from the top: the count of marks, the peer plus 1, and the activity
  uint64_t steps;            // that have ended
  uint64_t stamps[kStamps];  // a ring of nanoseconds, each above its activity
};

/// Marks must run one at a time. One of kIdle ends a step.
cudaError_t mark(cudaStream_t stream, MarkCounts* counts, MarkBoard* board, Activity activity,
                 int peer);

}  // namespace tandem::cuda
