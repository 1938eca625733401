#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "tests/emulator/card.hpp"

namespace tandem::emulator {

enum class AccessKind : uint8_t { kRead, kWrite, kAtomic };

/// Watches the shared memory of the blocks that one host thread runs. It turns each byte to NaN
/// before a block first uses it, and finds accesses that no barrier orders, whichever ran first.
class SharedMemory {
 public:
  SharedMemory();

  bool contains(const void* address) const { return offset_of(address) < bytes_; }

  void start_block(size_t dynamic_bytes);
  void pass_barrier() { barrier_time_ = ++now_; }

  /// Every warp operation consumes the warp's earlier reads; only __syncwarp publishes its writes.
  void pass_warp_operation(unsigned warp, bool publishes) {
    warps_[warp].reads_done = ++now_;
    if (publishes) warps_[warp].writes_done = now_;
  }

  /// Call before the access. Faults on a race, or past the end of dynamic shared memory.
  void check(const void* address, size_t bytes, AccessKind kind, unsigned thread);

 private:
  struct Access {
    uint32_t time = 0;
    uint16_t thread = 0;
    uint8_t bytes = 0;  // a bit for each byte of the word
    AccessKind kind = AccessKind::kRead;
  };

  /// The recent history of four bytes.
  struct Word {
    Access write;
    Access read;
    Access other_read;  // by another thread, of another warp if there was one
    uint32_t block_time = 0;
    uint8_t used_bytes = 0;
  };

  struct WarpTimes {
    uint32_t reads_done = 0;
    uint32_t writes_done = 0;
  };

  size_t offset_of(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start_);
  }

  void check_word(size_t index, Access access);
  void require_order(const Access& earlier, const Access& later) const;
  static void record(Access& slot, const Access& access);

  std::byte* start_ = nullptr;
  size_t bytes_ = 0;
  size_t dynamic_offset_ = 0;
  size_t dynamic_bytes_ = 0;
  std::vector<Word> words_;

  uint32_t now_ = 0;  // counts blocks, barriers and warp operations
  uint32_t block_time_ = 0;
  uint32_t barrier_time_ = 0;
  std::array<WarpTimes, kMaxThreadsPerBlock / kWarpSize> warps_{};
};

}  // namespace tandem::emulator
