#pragma once

#include <algorithm>
#include <cstddef>

namespace tandem::cuda {

/// The blocks that kernels with a ring of stages plan to have on each SM.
inline constexpr int kBlocksPerSm = 2;

/// A card's SMs.
struct Multiprocessors {
  int count;
  size_t shared_bytes;  // of each: 100 KiB on sm_86, sm_89 and sm_120, and 164 or more elsewhere

  /// The most stages, up to `most`, with which kBlocksPerSm blocks fit on an SM. A block has
  /// `other_bytes` of shared memory besides.
  int stages_for(size_t stage_bytes, size_t other_bytes, int most) const {
    constexpr size_t kDriverBytes = 1024;  // for each block
    const size_t room = shared_bytes / kBlocksPerSm - kDriverBytes - other_bytes;
    return std::clamp(static_cast<int>(room / stage_bytes), 1, most);
  }
};

}  // namespace tandem::cuda
