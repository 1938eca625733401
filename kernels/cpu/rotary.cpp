#include "kernels/cpu/rotary.hpp"

#include <cmath>

#include "kernels/cpu/kv_page.hpp"

namespace tandem::cpu {
namespace {

/// `T` is any type of the cache's width.
template <typename T>
void store(const float* keys, const float* values, int32_t page, int32_t offset,
           const KvCache& cache) {
  const int dim = cache.head_dim;
  for (int head = 0; head < cache.kv_heads; ++head) {
    const auto target = KvPage<T>::at(cache, page, head);
    T key[kMaxHeadDim];
    convert(keys + head * dim, DType::kFloat32, key, cache.type, dim);
    for (int i = 0; i < dim; ++i) target.keys[i * kPageTokens + offset] = key[i];
    convert(values + head * dim, DType::kFloat32, target.values + offset * dim, cache.type, dim);
  }
}

}  // namespace

void rotate_and_store(const VectorKernels& kernels, std::span<float> qkv, int32_t position,
                      int32_t page, const Rotation& rotation, const KvCache& cache) {
  const int half = cache.head_dim / 2;
  float cos[kMaxHeadDim / 2];
  float sin[kMaxHeadDim / 2];
  for (int i = 0; i < half; ++i) {
    const float angle = static_cast<float>(position) * rotation.frequencies[i];
    cos[i] = std::cos(angle) * rotation.amplitude;
    sin[i] = std::sin(angle) * rotation.amplitude;
  }

  float* values = qkv.data() + qkv.size() - cache.kv_heads * cache.head_dim;
  float* keys = values - cache.kv_heads * cache.head_dim;
  for (float* head = qkv.data(); head != values; head += cache.head_dim) {
    const float* norm = head < keys ? rotation.query_norm : rotation.key_norm;
    if (norm != nullptr) kernels.rms_norm(head, norm, rotation.norm_epsilon, head, cache.head_dim);
    for (int i = 0; i < half; ++i) {
      const float a = head[i];
      const float b = head[i + half];
      head[i] = a * cos[i] - b * sin[i];
      head[i + half] = b * cos[i] + a * sin[i];
    }
  }
  const auto store_as = cache.type == DType::kFloat32 ? store<float> : store<uint16_t>;
  store_as(keys, values, page, position % kPageTokens, cache);
}

}  // namespace tandem::cpu
