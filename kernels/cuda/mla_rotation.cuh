#pragma once

// Backend::rotate_and_store_latent, with a warp for each head and one for the key.

#include "kernels/cuda/kv_pages.cuh"
#include "kernels/cuda/mla.hpp"

namespace tandem::cuda {

template <typename T>
class LatentRotator {
 public:
  explicit LatentRotator(const LatentStore& op)
      : batch_(op.batch),
        queries_(op.queries),
        query_dim_(static_cast<int>(op.heads > 0 ? op.queries.cols / op.heads : 0)),
        keys_(op.keys),
        rotation_(op.rotation),
        cache_(op.cache) {}

  __device__ void rotate_query(int row, int head) const {
    const BatchSequence& sequence = sequence_of(batch_, row);
    if (sequence.is_padding()) return;
    T* x = queries_[row] + (head + 1) * query_dim_ - cache_.rotary_dim();
    rotate(x, sequence.position_of(row), [&](int i) -> T& { return x[i]; });
  }

  __device__ void store_key(int row) const {
    const BatchSequence& sequence = sequence_of(batch_, row);
    if (sequence.is_padding()) return;
    const int position = sequence.position_of(row);
    const int32_t page = batch_.pages[sequence.first_page + position / kPageTokens];
    const int latent = cache_.latent_dim;
    T* x = keys_[row];
    // In FP8 by way of `x`, as a scale needs all its values.
    const auto to = [&](int i) -> T& {
      return cache_.float8 ? x[i] : cache_.key(page, position)[cache_.key_index(i)];
    };
    normalise(x, to);
    rotate(x + latent, position, [&](int i) -> T& { return to(latent + i); });
    if (!cache_.float8) return;
    cache_.codes(page, position).store(x, latent, 0, 0);
    cache_.codes(page, position).store(x + latent, cache_.rotary_dim(), latent, 1);
  }

 private:
  /// `to(i)` = element i of `x`, turned. A lane alone reads and writes its pair.
  template <typename Place>
  __device__ void rotate(const T* x, int position, Place to) const {
    static_assert(kMaxRotaryDim <= 2 * kWarpSize);
    const int pair = this_lane();
    if (pair >= cache_.rotary_dim() / 2) return;
    const int i = rotation_.neighbours ? 2 * pair : pair;
    const int j = rotation_.neighbours ? i + 1 : i + cache_.rotary_dim() / 2;
    const float a = widen(x[i]) * rotation_.amplitude;
    const float b = widen(x[j]) * rotation_.amplitude;
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(position) * rotation_.frequencies[pair], &sine, &cosine);
    store(a * cosine - b * sine, to(i));
    store(b * cosine + a * sine, to(j));
  }

  /// With all loads started together.
  template <typename Place>
  __device__ void normalise(const T* x, Place to) const {
    constexpr int kEach = kMaxLatentDim / kWarpSize;
    const int dim = cache_.latent_dim;
    float gained[kEach];
    float squares = 0;
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int i = n * kWarpSize + this_lane();
      const float value = i < dim ? widen(x[i]) : 0.0F;
      gained[n] = i < dim ? value * rotation_.latent_norm[i] : 0.0F;
      squares += value * value;
    }
    const float scale = 1 / sqrtf(warp_reduce(squares, Sum{}) / dim + rotation_.norm_epsilon);
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int i = n * kWarpSize + this_lane();
      if (i < dim) store(gained[n] * scale, to(i));
    }
  }

  Batch batch_;
  Rows<T> queries_;
  int query_dim_;
  Rows<T> keys_;
  MlaRotation rotation_;
  MlaPages<T> cache_;
};

}  // namespace tandem::cuda
