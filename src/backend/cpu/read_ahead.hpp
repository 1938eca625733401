#pragma once

#include <unistd.h>

#include <algorithm>
#include <span>

#include "util/strings.hpp"

namespace tandem {

/// Brings memory into the processor's caches, a little at a time, while there is nothing else to
/// do.
class ReadAhead {
 public:
  void aim_at(std::span<const std::byte> memory) {
    left_ = memory.first(std::min(memory.size(), most_));
  }

  /// Takes a few microseconds. Returns whether more is left.
  bool advance() {
    const size_t bytes = std::min(left_.size(), kStepBytes);
    // Loads, as the processor may drop a prefetch.
    const auto* lines = reinterpret_cast<const volatile char*>(left_.data());
    for (size_t at = 0; at < bytes; at += kLineBytes) static_cast<void>(lines[at]);
    left_ = left_.subspan(bytes);
    return !left_.empty();
  }

 private:
  static constexpr size_t kLineBytes = 64;
  static constexpr size_t kStepBytes = 131072;

  /// Any more would push out what was fetched first. Of a large cache, a core can use only a part.
  size_t most_ = std::clamp<int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE) / 2, kMiB, 12 * kMiB);
  std::span<const std::byte> left_;
};

}  // namespace tandem
