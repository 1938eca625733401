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

/// Converts one of a token's two parts to the cache's type. In FP8 that overwrites `values`.
void narrow_part(std::span<float> values, const HeadPages& head, int32_t page, int32_t offset,
                 int part, void* to) {
  if (head.type == DType::kFloat8) {
    uint32_t largest = 0;  // as bits, among which a NaN is the largest
    for (const float value : values)
      largest = std::max(largest, std::bit_cast<uint32_t>(std::abs(value)));
    const float exact = std::max(std::bit_cast<float>(largest) / kLargestFloat8, 0x1p-126F);
    convert(&exact, DType::kFloat32, head.scale_at(page, offset, part), DType::kBFloat16, 1);
    const float inverse = 1 / head.scale(page, offset, part);
    for (float& value : values) value *= inverse;
  }
  convert(values.data(), DType::kFloat32, to, head.type, values.size());
}

/// `T` is any type of the cache's width.
template <typename T>
void store(float* keys, float* values, int32_t page, int32_t offset, const KvCache& cache) {
  const size_t dim = cache.head_dim;
  for (int head = 0; head < cache.kv_heads; ++head) {
    const HeadPages target = HeadPages::of(cache, head);
    T key[kMaxHeadDim];
    narrow_part({keys + head * dim, dim}, target, page, offset, 0, key);
    for (size_t i = 0; i < dim; ++i) target.keys<T>(page)[i * kPageTokens + offset] = key[i];
    narrow_part({values + head * dim, dim}, target, page, offset, 1, target.values(page, offset));
  }
}

void store_latent(float* key, int32_t page, int32_t offset, const KvCache& cache) {
  const HeadPages target = HeadPages::of(cache, 0);
  std::byte* to = target.values(page, offset);
  narrow_part({key, key + cache.latent_dim}, target, page, offset, 0, to);
  narrow_part({key + cache.latent_dim, key + cache.head_dim}, target, page, offset, 1,
              to + cache.latent_dim * size_of(cache.type));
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
  const auto store_as = cache.type == DType::kFloat32  ? store<float>
                        : cache.type == DType::kFloat8 ? store<uint8_t>
                                                       : store<uint16_t>;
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
  store_latent(key, page, position % kPageTokens, cache);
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
  store_latent(key, page, position % kPageTokens, indexer.keys);
}

}  // namespace tandem::cpu
