// MLA's cache store, and its plain attention kernel.

#include "kernels/cuda/kv_pages.cuh"
#include "kernels/cuda/mla.hpp"
#include "kernels/cuda/reduce.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

/// By one warp: `to(i)` = element i of `x`, turned. A lane alone reads and writes its pairs.
template <typename T, typename Place>
__device__ void rotate(const T* x, int dim, int position, const MlaRotation& rotation, Place to) {
  for (auto pair = static_cast<int>(threadIdx.x % kWarpSize); pair < dim / 2; pair += kWarpSize) {
    const int i = rotation.neighbours ? 2 * pair : pair;
    const int j = rotation.neighbours ? i + 1 : i + dim / 2;
    const float a = widen(x[i]) * rotation.amplitude;
    const float b = widen(x[j]) * rotation.amplitude;
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(position) * rotation.frequencies[pair], &sine, &cosine);
    store(a * cosine - b * sine, to(i));
    store(b * cosine + a * sine, to(j));
  }
}

/// By the whole block, with all loads started together.
template <typename T>
__device__ void store_latent(const T* x, int dim, const MlaRotation& rotation, T* key) {
  constexpr int kEach = kMaxLatentDim / kThreads;
  const auto thread = static_cast<int>(threadIdx.x);
  float gained[kEach];
  float squares = 0;
#pragma unroll
  for (int n = 0; n < kEach; ++n) {
    const int i = n * kThreads + thread;
    const float value = i < dim ? widen(x[i]) : 0.0F;
    gained[n] = i < dim ? value * rotation.latent_norm[i] : 0.0F;
    squares += value * value;
  }
  const float scale = 1 / sqrtf(block_reduce(squares, Sum{}) / dim + rotation.norm_epsilon);
#pragma unroll
  for (int n = 0; n < kEach; ++n) {
    const int i = n * kThreads + thread;
    if (i < dim) store(gained[n] * scale, key[MlaPages<T>::key_index(i)]);
  }
}

/// The grid is [rows, blocks of kWarps query heads, then one for the key if it is stored].
template <typename T>
__global__ void __launch_bounds__(kThreads)
    rotate_latent_kernel(Turn turn, Batch batch, Rows<T> queries, int heads, int query_dim,
                         Rows<const T> keys, MlaRotation rotation, MlaPages<T> cache) {
  turn.take();
  const auto row = static_cast<int>(blockIdx.x);
  const BatchSequence& sequence = sequence_of(batch, row);
  if (sequence.is_padding()) return;
  const int position = sequence.position_of(row);
  const int first_head = static_cast<int>(blockIdx.y) * kWarps;
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);

  if (first_head < heads) {
    if (first_head + warp >= heads) return;
    T* x = queries[row] + (first_head + warp + 1) * query_dim - cache.rotary_dim();
    rotate(x, cache.rotary_dim(), position, rotation, [&](int i) -> T& { return x[i]; });
    return;
  }

  T* key = cache.key(batch.pages[sequence.first_page + position / kPageTokens], position);
  store_latent(keys[row], cache.latent_dim, rotation, key);
  if (warp != 0) return;
  rotate(keys[row] + cache.latent_dim, cache.rotary_dim(), position, rotation,
         [&](int i) -> T& { return key[cache.key_index(cache.latent_dim + i)]; });
}

template <typename T>
__device__ float score_key(const T* key, const float* query, int dim) {
  float score = 0;
  for (int first = 0; first < dim; first += kKeyRun) {
    const auto run =
        *reinterpret_cast<const Packed<T, kKeyRun>*>(key + MlaPages<T>::key_index(first));
    const auto factors = *reinterpret_cast<const Packed<float, kKeyRun>*>(query + first);
#pragma unroll
    for (int i = 0; i < kKeyRun; ++i) score += factors.values[i] * widen(run.values[i]);
  }
  return score;
}

/// The grid is [rows, heads]. Of each kThreads tokens, a thread scores one, and then sums its own
/// few columns over all. Nothing past the row's position is loaded.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    plain_mla_kernel(Turn turn, Batch batch, Rows<const T> absorbed, Rows<const T> queries,
                     int query_dim, MlaPages<T> cache, float scale, Rows<T> out) {
  turn.take();
  constexpr int kCols = kMaxLatentDim / kThreads;
  __shared__ Packed<float, kKeyRun> query_runs[(kMaxLatentDim + kMaxRotaryDim) / kKeyRun];
  __shared__ float weights[kThreads];
  const auto row = static_cast<int>(blockIdx.x);
  const auto head = static_cast<int>(blockIdx.y);
  const auto thread = static_cast<int>(threadIdx.x);
  const BatchSequence& sequence = sequence_of(batch, row);
  const int length = sequence.is_padding() ? 0 : sequence.position_of(row) + 1;
  const int32_t* pages = batch.pages + sequence.first_page;
  const auto key_at = [&](int token) {
    if (batch.lists_tokens) return cache.key(pages[token] / kPageTokens, pages[token]);
    return cache.key(pages[token / kPageTokens], token);
  };

  auto* query = reinterpret_cast<float*>(query_runs);
  for (int i = thread; i < cache.head_dim; i += kThreads) {
    query[i] = scale * widen(i < cache.latent_dim
                                 ? absorbed[row][head * cache.latent_dim + i]
                                 : queries[row][(head + 1) * query_dim - cache.head_dim + i]);
  }
  __syncthreads();

  const int col = thread * kCols;
  const bool has_cols = col < cache.latent_dim;
  float max_score = -INFINITY;
  float weight_sum = 0;
  float acc[kCols] = {};
  for (int first = 0; first < length; first += kThreads) {
    const int token = first + thread;
    const float score =
        token < length ? score_key(key_at(token), query, cache.head_dim) : -INFINITY;
    const float new_max = fmaxf(max_score, block_reduce(score, Max{}));
    const float shrink = expf(max_score - new_max);
    max_score = new_max;
    weights[thread] = expf(score - new_max);
    weight_sum = weight_sum * shrink + block_reduce(weights[thread], Sum{});
#pragma unroll
    for (int i = 0; i < kCols; ++i) acc[i] *= shrink;
    const int count = has_cols ? min(length - first, kThreads) : 0;
    for (int n = 0; n < count; ++n) {
      const auto values =
          *reinterpret_cast<const Packed<T, kCols>*>(key_at(first + n) + cache.key_index(col));
      const float weight = weights[n];
#pragma unroll
      for (int i = 0; i < kCols; ++i) acc[i] += weight * widen(values.values[i]);
    }
  }
  if (!has_cols) return;
#pragma unroll
  for (int i = 0; i < kCols; ++i) {
    store(length == 0 ? 0.0F : acc[i] / weight_sum, out[row][head * cache.latent_dim + col + i]);
  }
}

bool has_kernels(const KvCache& cache, DType type) {
  return cache.type == type && has_mla_kernels(cache.latent_dim, cache.head_dim - cache.latent_dim);
}

}  // namespace

cudaError_t rotate_and_store_latent(cudaStream_t stream, const Batch& batch, TensorView queries,
                                    int heads, TensorView keys, const MlaRotation& rotation,
                                    const KvCache& cache) {
  const LaunchShape shape{dim3(batch.row_count, ceil_div(heads, kWarps) + cache.kv_heads),
                          dim3(kThreads)};
  if (shape.grid.x == 0 || shape.grid.y == 0) return cudaSuccess;
  if (!has_kernels(cache, keys.type)) return cudaErrorInvalidValue;
  const auto query_dim = static_cast<int>(heads > 0 ? queries.cols / heads : 0);
  return with_activation_type(keys.type, [&](auto value) {
    using T = decltype(value);
    return launch(rotate_latent_kernel<T>, shape, stream, batch, Rows<T>(queries), heads, query_dim,
                  Rows<const T>(keys), rotation, MlaPages<T>(cache));
  });
}

cudaError_t attend_absorbed(cudaStream_t stream, const Batch& batch, TensorView absorbed,
                            TensorView queries, const KvCache& cache, float scale, TensorView out) {
  if (out.empty()) return cudaSuccess;
  if (!has_kernels(cache, out.type)) return cudaErrorInvalidValue;
  const int64_t heads = out.cols / cache.latent_dim;
  const LaunchShape shape{dim3(out.rows, heads), dim3(kThreads)};
  return with_activation_type(out.type, [&](auto value) {
    using T = decltype(value);
    return launch(plain_mla_kernel<T>, shape, stream, batch, Rows<const T>(absorbed),
                  Rows<const T>(queries), static_cast<int>(queries.cols / heads),
                  MlaPages<T>(cache), scale, Rows<T>(out));
  });
}

}  // namespace tandem::cuda
