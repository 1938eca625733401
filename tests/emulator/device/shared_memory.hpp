#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tests/emulator/device/races.hpp"

namespace tandem::emulator {

/// Watches the shared memory of the blocks that one host thread runs. It turns each byte to NaN
/// before a block first uses it.
class SharedMemory {
 public:
  explicit SharedMemory(const Barriers& barriers);

  bool contains(const void* address) const { return offset_of(address) < bytes_; }

  void start_launch(size_t dynamic_bytes) { dynamic_bytes_ = dynamic_bytes; }
  /// For when the barriers' clock starts again.
  void forget() { words_.assign(words_.size(), {}); }

  /// Call before the access. Faults on a race, or past the end of dynamic shared memory.
  void check(const void* address, size_t bytes, AccessKind kind, unsigned thread);

 private:
  struct Word {
    History history;
    uint32_t block_time = 0;
    uint8_t used_bytes = 0;
  };

  size_t offset_of(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start_);
  }

  void check_word(size_t index, Access access);

  const Barriers& barriers_;
  std::byte* start_ = nullptr;
  size_t bytes_ = 0;
  size_t dynamic_offset_ = 0;
  size_t dynamic_bytes_ = 0;
  std::vector<Word> words_;
};

}  // namespace tandem::emulator
