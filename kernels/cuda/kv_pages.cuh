#pragma once

#include <cstdint>

#include "kernels/common/op_arguments.hpp"
#include "kernels/cuda/float8_pages.cuh"
#include "kernels/cuda/values.cuh"

namespace tandem::cuda {

/// The values of a key that lie together: 16 bytes.
inline constexpr int kKeyRun = 8;

inline bool suits_activations(const KvCache& cache, DType type) {
  return type != DType::kFloat32 && (cache.type == type || cache.type == DType::kFloat8);
}

/// The arrangement inside a page of 16-bit values. For each KV head it holds
///   keys   [head_dim / kKeyRun][kPageTokens][kKeyRun], as attention gives a lane to each token,
///   values [kPageTokens][head_dim], as it then gives a lane to each pair of columns,
/// so that the loads of a warp are contiguous in both. page_tiles.cuh copies whole heads of a page
/// and relies on this arrangement.
template <typename T>
struct KvPages {
  explicit KvPages(const KvCache& cache)
      : data(static_cast<T*>(cache.data)),
        kv_heads(cache.kv_heads),
        head_dim(cache.head_dim),
        float8(cache.type == DType::kFloat8) {}

  /// Element `i` of the key is at `key_index(i)` from here.
  __device__ T* key(int32_t page, int head, int position) const {
    return keys_of(page, head) + position % kPageTokens * kKeyRun;
  }
  __device__ static int key_index(int i) {
    return i / kKeyRun * kPageTokens * kKeyRun + i % kKeyRun;
  }

  __device__ T* value(int32_t page, int head, int position) const {
    return keys_of(page, head) + (kPageTokens + position % kPageTokens) * head_dim;
  }

  __device__ T* keys_of(int32_t page, int head) const {
    return data + (int64_t{page} * kv_heads + head) * (2 * kPageTokens * head_dim);
  }

  __device__ Float8Token<T> codes(int32_t page, int head, int position) const {
    return {data, int64_t{page} * kv_heads + head, 2 * head_dim, position};
  }

  // `kCount` neighbours within a run, in either type of cache.

  template <int kCount>
  __device__ Packed<T, kCount> load_key(int32_t page, int head, int position, int col) const {
    if (float8) return codes(page, head, position).template load<kCount>(col, 0);
    return reinterpret_cast<const Packed<T, kCount>&>(key(page, head, position)[key_index(col)]);
  }
  template <int kCount>
  __device__ Packed<T, kCount> load_value(int32_t page, int head, int position, int col) const {
    if (float8) return codes(page, head, position).template load<kCount>(head_dim + col, 1);
    return reinterpret_cast<const Packed<T, kCount>&>(value(page, head, position)[col]);
  }

  T* data;
  int kv_heads;
  int head_dim;
  bool float8;
};

/// A page of a latent cache holds only the keys of one head, arranged as above.
template <typename T>
struct MlaPages {
  explicit MlaPages(const KvCache& cache)
      : data(static_cast<T*>(cache.data)),
        head_dim(cache.head_dim),
        latent_dim(cache.latent_dim),
        float8(cache.type == DType::kFloat8) {}

  __device__ T* key(int32_t page, int position) const {
    return data + int64_t{page} * kPageTokens * head_dim + position % kPageTokens * kKeyRun;
  }
  __device__ static int key_index(int i) { return KvPages<T>::key_index(i); }
  __device__ int rotary_dim() const { return head_dim - latent_dim; }

  __device__ Float8Token<T> codes(int32_t page, int position) const {
    return {data, page, head_dim, position};
  }

  /// `kCount` neighbours within a run, in either type of cache.
  template <int kCount>
  __device__ Packed<T, kCount> load(int32_t page, int position, int col) const {
    if (float8) return codes(page, position).template load<kCount>(col, col < latent_dim ? 0 : 1);
    return reinterpret_cast<const Packed<T, kCount>&>(key(page, position)[key_index(col)]);
  }

  T* data;
  int head_dim;
  int latent_dim;
  bool float8;
};

}  // namespace tandem::cuda
