#pragma once

#include <cstdint>
#include <span>
#include <utility>

namespace tandem::emulator {

/// Decides every order that CUDA leaves open. Unlike <random>, it is the same with every library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint32_t bits() {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;  // Knuth's MMIX generator
    return static_cast<uint32_t>(state_ >> 32);
  }

  uint32_t below(uint64_t limit) { return static_cast<uint32_t>((bits() * limit) >> 32); }

  template <typename T>
  void shuffle(std::span<T> items) {
    for (size_t left = items.size(); left > 1; --left) {
      std::swap(items[left - 1], items[below(left)]);
    }
  }

 private:
  uint64_t state_;
};

}  // namespace tandem::emulator
