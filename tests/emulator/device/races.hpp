#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "tests/emulator/card.hpp"

namespace tandem::emulator {

enum class AccessKind : uint8_t { kRead, kWrite, kAtomic };

const char* verb(AccessKind kind);

inline constexpr size_t kWordBytes = 4;

/// Of one word, by a thread of the running block.
struct Access {
  uint32_t time = 0;
  uint16_t thread = 0;
  uint8_t bytes = 0;  // a bit for each byte of the word
  AccessKind kind = AccessKind::kRead;
};

/// Calls visit(word, bytes) for each word that the bytes from `begin` on lie in.
inline void for_words(size_t begin, size_t bytes, const auto& visit) {
  if (bytes == kWordBytes && begin % kWordBytes == 0) return visit(begin / kWordBytes, 0b1111);
  for (size_t at = begin, end = begin + bytes; at < end;) {
    const size_t count = std::min(end - at, kWordBytes - at % kWordBytes);
    visit(at / kWordBytes, static_cast<uint8_t>(((1U << count) - 1) << at % kWordBytes));
    at += count;
  }
}

/// The running block's accesses to a word that may still race with a later one.
struct History {
  Access write;
  Access other_write;  // of other bytes
  Access read;
  Access other_read;  // by another thread, of another warp if there was one
};

/// What orders the threads of a block: its barriers and __syncwarp, but no shuffle, vote or matrix
/// instruction. It finds accesses that nothing orders, whichever ran first.
class Barriers {
 public:
  /// Counts blocks and barriers.
  uint32_t now() const { return now_; }
  uint32_t block_time() const { return block_time_; }

  void start_block() { block_time_ = barrier_time_ = ++now_; }
  void pass_barrier() { barrier_time_ = ++now_; }
  void pass_warp_barrier(unsigned warp) { warp_times_[warp] = ++now_; }

  /// Faults on a race in this kind of `memory`, and else adds `access` to the history.
  void check(History& history, const Access& access, const char* memory) const {
    if (access.kind != AccessKind::kAtomic || history.write.kind != AccessKind::kAtomic) {
      require_order(history.write, access, memory);
    }
    require_order(history.other_write, access, memory);
    if (access.kind == AccessKind::kRead) return add_read(history, access);
    require_order(history.read, access, memory);
    require_order(history.other_read, access, memory);
    if (!continues(history.write, access) && (history.write.bytes & ~access.bytes) != 0) {
      history.other_write = history.write;
    }
    record(history.write, access);
  }

  void add_read(History& history, const Access& access) const {
    const bool keeps_other_warp =
        history.other_read.time >= barrier_time_ &&
        history.other_read.thread / kWarpSize != access.thread / kWarpSize;
    if (history.read.thread != access.thread && !keeps_other_warp) {
      history.other_read = history.read;
    }
    record(history.read, access);
  }

 private:
  void require_order(const Access& earlier, const Access& later, const char* memory) const {
    if (earlier.time < barrier_time_ || earlier.thread == later.thread ||
        (earlier.bytes & later.bytes) == 0) {
      return;
    }
    const unsigned warp = later.thread / kWarpSize;
    if (earlier.thread / kWarpSize == warp && earlier.time < warp_times_[warp]) return;
    report(earlier, later, memory);
  }

  static bool continues(const Access& slot, const Access& access) {
    return slot.time == access.time && slot.thread == access.thread && slot.kind == access.kind;
  }

  static void record(Access& slot, const Access& access) {
    const uint8_t earlier = continues(slot, access) ? slot.bytes : 0;
    slot = access;
    slot.bytes |= earlier;
  }

  [[noreturn]] static void report(const Access& earlier, const Access& later, const char* memory);

  uint32_t now_ = 0;
  uint32_t block_time_ = 0;
  uint32_t barrier_time_ = 0;
  std::array<uint32_t, kMaxThreadsPerBlock / kWarpSize> warp_times_{};
};

}  // namespace tandem::emulator
