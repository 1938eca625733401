#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tandem {

/// An open-addressed hash table of a fixed capacity, in one allocation. A default `Slot` is
/// `empty()`; the caller hashes and compares.
template <typename Slot>
class FlatTable {
 public:
  explicit FlatTable(size_t capacity)
      : slots_(std::bit_ceil(capacity + capacity / 2 + 2)),
        shift_(64 - std::countr_zero(slots_.size())) {}

  /// The slot that `matches`, or else the empty one where it belongs.
  template <typename Matches>
  const Slot& find(uint64_t hash, Matches&& matches) const {
    size_t index = hash * 0x9E3779B97F4A7C15 >> shift_;
    while (!slots_[index].empty() && !matches(slots_[index])) {
      index = (index + 1) & (slots_.size() - 1);
    }
    return slots_[index];
  }

  template <typename Matches>
  void put(uint64_t hash, Matches&& matches, const Slot& slot) {
    slots_[&find(hash, matches) - slots_.data()] = slot;
  }

 private:
  std::vector<Slot> slots_;
  int shift_;
};

}  // namespace tandem
