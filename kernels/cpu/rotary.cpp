#include "kernels/cpu/scalar_kernels.hpp"

#include <cmath>
#include <numeric>

#include "kernels/cpu/kv_page.hpp"

namespace tandem::cpu {
namespace {

/// The rotation of one position, for all of its heads.
class Turn {
 public:
  Turn(int32_t position, const float* frequencies, int pairs, float amplitude) : pairs_(pairs) {
    for (int i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(position) * frequencies[i];
      cos_[i] = std::cos(angle) * amplitude;
      sin_[i] = std::sin(angle) * amplitude;
    }
  }

  void halves(float* head) const { apply<1>(head, head + pairs_); }
  void neighbours(float* head) const { apply<2>(head, head + 1); }

 private:
  template <int Step>
  void apply(float* first, float* second) const {
    for (int i = 0; i < pairs_; ++i) {
      const float a = first[i * Step];
      const float b = second[i * Step];
      first[i * Step] = a * cos_[i] - b * sin_[i];
      second[i * Step] = b * cos_[i] + a * sin_[i];
    }
  }

  int pairs_;
  float cos_[kMaxHeadDim / 2];
  float sin_[kMaxHeadDim / 2];
};

/// `T` is any type of the cache's width.
template <typename T>
void store(const float* keys, const float* values, int32_t page, int32_t offset,
           const KvCache& cache) {
  const int dim = cache.head_dim;
  for (int head = 0; head < cache.kv_heads; ++head) {
    const HeadPages target = HeadPages::of(cache, head);
    T key[kMaxHeadDim];
    convert(keys + head * dim, DType::kFloat32, key, cache.type, dim);
    for (int i = 0; i < dim; ++i) target.keys<T>(page)[i * kPageTokens + offset] = key[i];
    convert(values + head * dim, DType::kFloat32, target.values(page, offset), cache.type, dim);
  }
}

}  // namespace

void rotate_and_store(const VectorKernels& kernels, std::span<float> qkv, int32_t position,
                      int32_t page, const Rotation& rotation, const KvCache& cache) {
  const Turn turn(position, rotation.frequencies, (cache.head_dim - rotation.unturned) / 2,
                  rotation.amplitude);
  float* values = qkv.data() + qkv.size() - cache.kv_heads * cache.head_dim;
  float* keys = values - cache.kv_heads * cache.head_dim;
  for (float* head = qkv.data(); head != values; head += cache.head_dim) {
    const float* norm = head < keys ? rotation.query_norm : rotation.key_norm;
    if (norm != nullptr) kernels.rms_norm(head, norm, rotation.norm_epsilon, head, cache.head_dim);
    turn.halves(head);
  }
  const auto store_as = cache.type == DType::kFloat32 ? store<float> : store<uint16_t>;
  store_as(keys, values, page, position % kPageTokens, cache);
}

void rotate_and_store_latent(const VectorKernels& kernels, std::span<float> queries, int32_t heads,
                             float* key, int32_t position, int32_t page,
                             const MlaRotation& rotation, const KvCache& cache) {
  const int rotary = cache.head_dim - cache.latent_dim;
  const Turn turn(position, rotation.frequencies, rotary / 2, rotation.amplitude);
  const auto turn_before = [&](float* end) {
    rotation.neighbours ? turn.neighbours(end - rotary) : turn.halves(end - rotary);
  };
  for (int head = 1; head <= heads; ++head) {
    turn_before(queries.data() + queries.size() / heads * head);
  }
  if (cache.kv_heads == 0) return;
  kernels.rms_norm(key, rotation.latent_norm, rotation.norm_epsilon, key, cache.latent_dim);
  turn_before(key + cache.head_dim);
  convert(key, DType::kFloat32, HeadPages::of(cache, 0).values(page, position % kPageTokens),
          cache.type, cache.head_dim);
}

void rotate_and_store_index(const VectorKernels& kernels, float* queries, float* key,
                            int32_t position, int32_t page, const Indexer& indexer) {
  const int dim = indexer.keys.head_dim;
  const Turn turn(position, indexer.frequencies, indexer.rotary_dim / 2, indexer.amplitude);
  for (int head = 0; head < indexer.heads; ++head) turn.halves(queries + head * dim);
  const float mean = std::accumulate(key, key + dim, 0.0F) / static_cast<float>(dim);
  for (int i = 0; i < dim; ++i) key[i] -= mean;
  kernels.rms_norm(key, indexer.norm_weight, indexer.norm_epsilon, key, dim);
  kernels.add(indexer.norm_bias, key, dim);
  turn.halves(key);
  convert(key, DType::kFloat32, HeadPages::of(indexer.keys, 0).values(page, position % kPageTokens),
          indexer.keys.type, dim);
}

}  // namespace tandem::cpu
