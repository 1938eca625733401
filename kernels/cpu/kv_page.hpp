#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/common/op_arguments.hpp"

namespace tandem::cpu {

/// The most of a key that is not latent.
inline constexpr int kMaxHeadDim = 512;

/// One head's keys and values, in every page.
///
/// A page's values are [kPageTokens, value_dim]. Its keys are [key_dim, kPageTokens], so that a
/// vector holds several tokens' scores. A latent page is one [kPageTokens, key_dim] for both.
/// In FP8, a token's two scales follow its value, as bfloat16.
struct HeadPages {
  DType type;
  bool latent;
  int32_t key_dim;
  int32_t value_dim;
  void* first_keys;
  void* first_values;
  size_t key_step;  // bytes from one page to the next
  size_t value_step;

  static HeadPages of(const KvCache& cache, int64_t kv_head) {
    const bool latent = cache.latent_dim > 0;
    const size_t half = size_of(cache.type) * kPageTokens * cache.head_dim;
    std::byte* keys = static_cast<std::byte*>(cache.data) +
                      kv_head * (cache.page_bytes() / std::max(cache.kv_heads, 1));
    return {.type = cache.type,
            .latent = latent,
            .key_dim = cache.head_dim,
            .value_dim = latent ? cache.latent_dim : cache.head_dim,
            .first_keys = keys,
            .first_values = latent ? keys : keys + half,
            .key_step = cache.page_bytes(),
            .value_step = cache.page_bytes()};
  }

  /// Elements from one token's value to the next.
  int32_t value_stride() const {
    return (latent ? key_dim : value_dim) + (type == DType::kFloat8 ? KvCache::kScaleBytes : 0);
  }

  /// Where scale `part` of a token lies.
  std::byte* scale_at(int64_t page, int64_t token, int part) const {
    return values(page, token + 1) - KvCache::kScaleBytes + part * sizeof(uint16_t);
  }
  float scale(int64_t page, int64_t token, int part) const {
    uint16_t bits = 0;
    std::memcpy(&bits, scale_at(page, token, part), sizeof bits);
    return std::bit_cast<float>(uint32_t{bits} << 16);
  }

  template <typename T>
  T* keys(int64_t page) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(first_keys) + page * key_step);
  }
  template <typename T = std::byte>
  T* values(int64_t page, int64_t token = 0) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(first_values) + page * value_step +
                                token * value_stride() * size_of(type));
  }
};

}  // namespace tandem::cpu
