#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "tests/emulator/device/races.hpp"
#include "tests/emulator/memory.hpp"

namespace tandem::emulator {

/// Finds the races of one launch in device memory: within a block as in shared memory, and between
/// blocks, which nothing orders.
///
/// Most of what a kernel reads it never writes. So reads of an allocation are only listed, and get
/// a history for each word once something is written to it.
class DeviceRaces {
 public:
  explicit DeviceRaces(const Barriers& barriers) : barriers_(barriers) {}

  /// Call before the access, which lies within `allocation`.
  void check(const Allocation& allocation, const void* address, size_t bytes, AccessKind kind,
             unsigned thread) {
    if (kind != AccessKind::kRead || allocation.watched || bytes > kLongestListed ||
        reads_.size() == kMostListed) {
      return check_words(allocation, address, bytes, kind, thread);
    }
    // The compiler often loads a vector in pieces.
    if (Read* last = reads_.empty() ? nullptr : &reads_.back();
        last != nullptr && last->address + last->bytes == address && last->thread == thread &&
        last->time == barriers_.now() && last->bytes < kLongestListed) {
      last->bytes += bytes;
      return;
    }
    reads_.push_back({static_cast<const std::byte*>(address), barriers_.now(),
                      static_cast<uint16_t>(thread), static_cast<uint16_t>(bytes)});
  }

  void end_launch();

 private:
  static constexpr size_t kMostListed = size_t{1} << 23;
  static constexpr size_t kLongestListed = 1024;
  static constexpr size_t kPageWords = 128;

  struct Read {
    const std::byte* address;
    uint32_t time;
    uint16_t thread;
    uint16_t bytes;
  };

  using BytesByKind = std::array<uint8_t, 3>;
  struct Word {
    History history;
    uint32_t block_time = 0;
    BytesByKind of_this_block{};
    BytesByKind of_other_blocks{};
  };
  using Page = std::array<Word, kPageWords>;

  void check_words(const Allocation& allocation, const void* address, size_t bytes, AccessKind kind,
                   unsigned thread);
  void watch(const Allocation& allocation);
  Word& word_at(size_t index);

  const Barriers& barriers_;
  std::vector<Read> reads_;
  std::vector<const Allocation*> watched_;
  std::unordered_map<size_t, Page*> pages_;
  std::array<std::pair<size_t, Page*>, 64> recent_{};
  std::vector<std::unique_ptr<Page>> pool_;  // the first `pages_.size()` are in use
};

}  // namespace tandem::emulator
