#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/kv_pages.cuh"
#include "kernels/cuda/reduce.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;

/// A warp per head of a row. A lane turns the pairs (i, i + half) that it alone writes.
template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotate_kernel(Turn turn, Batch batch, Rows<T> qkv, int query_heads, Rotation rotation,
                  KvPages<T> cache) {
  turn.take();
  const auto row = static_cast<int>(blockIdx.x);
  const auto head = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize);
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  if (head >= query_heads + 2 * cache.kv_heads) return;

  const BatchSequence& sequence = sequence_of(batch, row);
  if (sequence.is_padding()) return;
  const int position = sequence.position_of(row);
  const int32_t page = batch.pages[sequence.first_page + position / kPageTokens];
  T* x = qkv[row] + head * cache.head_dim;

  if (head >= query_heads + cache.kv_heads) {
    const int kv_head = head - query_heads - cache.kv_heads;
    if (cache.float8) {
      return cache.codes(page, kv_head, position).store(x, cache.head_dim, cache.head_dim, 1);
    }
    T* value = cache.value(page, kv_head, position);
    for (int i = lane; i < cache.head_dim; i += kWarpSize) value[i] = x[i];
    return;
  }

  const bool is_query = head < query_heads;
  const int half = (cache.head_dim - rotation.unturned) / 2;
  const float* norm = is_query ? rotation.query_norm : rotation.key_norm;
  float scale = 1;
  if (norm != nullptr) {
    float squares = 0;
    for (int i = lane; i < cache.head_dim; i += kWarpSize) squares += widen(x[i]) * widen(x[i]);
    scale /= sqrtf(warp_reduce(squares, Sum{}) / cache.head_dim + rotation.norm_epsilon);
    __syncwarp();
  }

  const bool in_place = is_query || cache.float8;  // a scale needs the whole key
  T* to = in_place ? x : cache.key(page, head - query_heads, position);
  for (int i = 2 * half + lane; i < cache.head_dim; i += kWarpSize) {
    store(widen(x[i]) * (norm != nullptr ? scale * norm[i] : scale),
          to[in_place ? i : cache.key_index(i)]);
  }
  scale *= rotation.amplitude;
  for (int i = lane; i < half; i += kWarpSize) {
    const int j = i + half;
    const float a = widen(x[i]) * (norm != nullptr ? scale * norm[i] : scale);
    const float b = widen(x[j]) * (norm != nullptr ? scale * norm[j] : scale);
    // Not the __sinf intrinsic, whose error grows with the angle.
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(position) * rotation.frequencies[i], &sine, &cosine);
    store(a * cosine - b * sine, to[in_place ? i : cache.key_index(i)]);
    store(b * cosine + a * sine, to[in_place ? j : cache.key_index(j)]);
  }
  if (cache.float8 && !is_query) {
    cache.codes(page, head - query_heads, position).store(x, cache.head_dim, 0, 0);
  }
}

}  // namespace

cudaError_t rotate_and_store(cudaStream_t stream, const Batch& batch, TensorView qkv,
                             const Rotation& rotation, const KvCache& cache) {
  if (qkv.empty()) return cudaSuccess;
  if (!suits_activations(cache, qkv.type)) return cudaErrorInvalidValue;
  const auto heads = static_cast<int>(qkv.cols / cache.head_dim);
  const LaunchShape shape{dim3(qkv.rows, ceil_div(heads, kWarps)), dim3(kWarps * kWarpSize)};
  return with_activation_type(qkv.type, [&](auto value) {
    using T = decltype(value);
    return launch(rotate_kernel<T>, shape, stream, batch, Rows<T>(qkv), heads - 2 * cache.kv_heads,
                  rotation, KvPages<T>(cache));
  });
}

}  // namespace tandem::cuda
