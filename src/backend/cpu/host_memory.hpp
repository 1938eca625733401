#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backend/backend.hpp"

namespace tandem {

/// Zeroed memory that becomes resident a small page at a time, as it is touched.
Buffer map_lazily(size_t bytes);

/// Zeroed memory for weights, end to end on huge pages: they halve the cost of both loading and
/// reading. All of it is freed with the arena.
class WeightArena {
 public:
  std::byte* take(size_t bytes);
  /// What has been taken from `address` on, as far as it is in one piece.
  std::span<const std::byte> taken_from(const std::byte* address) const;

 private:
  struct Region {
    Buffer memory;
    std::byte* next;
  };

  std::vector<Region> regions_;
  size_t left_ = 0;  // in the last
};

}  // namespace tandem
