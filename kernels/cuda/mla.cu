// MLA's cache store, and its plain attention kernel.

#include "kernels/cuda/mla_rotation.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

/// The grid is [rows, blocks of kWarps], which take the query heads and then the key.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    rotate_latent_kernel(Turn turn, LatentRotator<T> rotator, int heads, bool stores) {
  turn.take();
  const auto row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y) * kWarps + this_warp();
  if (head < heads) rotator.rotate_query(row, head);
  if (head == heads && stores) rotator.store_key(row);
}

/// `run_at(col)` gives a run of the key.
template <typename RunAt>
__device__ float score_key(RunAt run_at, const float* query, int dim) {
  float score = 0;
  for (int first = 0; first < dim; first += kKeyRun) {
    const auto run = run_at(first);
    const auto factors = *reinterpret_cast<const Packed<float, kKeyRun>*>(query + first);
#pragma unroll
    for (int i = 0; i < kKeyRun; ++i) score += factors.values[i] * widen(run.values[i]);
  }
  return score;
}

/// The grid is [rows, heads]. Of each kThreads tokens, a thread scores one, and then sums its own
/// few columns over all. Nothing past the row's position is loaded.
template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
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
  const auto page_of = [&](int token) {
    return batch.lists_tokens ? pages[token] / kPageTokens : pages[token / kPageTokens];
  };
  const auto position_of = [&](int token) { return batch.lists_tokens ? pages[token] : token; };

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
    const int32_t page = token < length ? page_of(token) : 0;
    const int position = token < length ? position_of(token) : 0;
    const auto run_at = [&](int at) { return cache.template load<kKeyRun>(page, position, at); };
    const float score = token < length ? score_key(run_at, query, cache.head_dim) : -INFINITY;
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
          cache.template load<kCols>(page_of(first + n), position_of(first + n), col);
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
  return suits_activations(cache, type) &&
         has_mla_kernels(cache.latent_dim, cache.head_dim - cache.latent_dim);
}

}  // namespace

cudaError_t rotate_and_store_latent(cudaStream_t stream, const LatentStore& op) {
  const LaunchShape shape{dim3(op.batch.row_count, ceil_div(op.heads + op.cache.kv_heads, kWarps)),
                          dim3(kThreads)};
  if (shape.grid.x == 0 || shape.grid.y == 0) return cudaSuccess;
  if (!has_kernels(op.cache, op.keys.type)) return cudaErrorInvalidValue;
  return with_activation_type(op.keys.type, [&](auto value) {
    using T = decltype(value);
    return launch(rotate_latent_kernel<T>, shape, stream, LatentRotator<T>(op), op.heads,
                  op.cache.kv_heads > 0);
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
