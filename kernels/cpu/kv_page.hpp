#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/common/op_arguments.hpp"

namespace tandem::cpu {

inline constexpr int kMaxHeadDim = 512;

/// One head's part of a page. Keys are transposed, so that a vector holds several tokens' scores.
template <typename T>
struct KvPage {
  T* keys;    // [head_dim, kPageTokens]
  T* values;  // [kPageTokens, head_dim]

  static KvPage at(const KvCache& cache, int64_t page, int64_t kv_head) {
    const int64_t half = int64_t{kPageTokens} * cache.head_dim;
    T* keys = static_cast<T*>(cache.data) + (page * cache.kv_heads + kv_head) * 2 * half;
    return {keys, keys + half};
  }
};

}  // namespace tandem::cpu
