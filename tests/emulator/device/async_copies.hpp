#pragma once

#include <array>
#include <cstddef>
#include <vector>

namespace tandem::emulator {

/// One thread's `cp.async` copies. A copy may land at any time up to its wait, so it counts as a
/// write at both ends, and its target holds NaN in between.
class AsyncCopies {
 public:
  void start(void* to, const void* from, size_t size, bool wanted, const void* instruction);
  void commit() { ++groups_; }
  /// Lands all but the latest `pending` groups. Copies that are in no group yet stay in flight.
  void wait(size_t pending, const void* instruction);
  /// Faults if a copy is in flight: it could land in the shared memory of the next block.
  void exit_thread();

 private:
  struct Copy {
    void* to;
    std::array<std::byte, 16> bytes;
    size_t size;
    size_t group;
  };

  std::vector<Copy> in_flight_;
  size_t groups_ = 0;
};

}  // namespace tandem::emulator
