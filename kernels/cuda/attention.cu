// Causal paged attention, for prefill and decode alike.
//
// A block takes one row and up to kHeads query heads of one KV head, which share each load of a key
// or value. Its warps deal the context out in tiles of 32 tokens, each keeping an online softmax of
// its own, and merge at the end. Nothing past the row's position is ever loaded, as a weight of
// zero would not hide a stale NaN.

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/kv_pages.cuh"
#include "kernels/cuda/reduce.cuh"

namespace tandem::cuda {
namespace {

constexpr int kHeads = 4;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
/// The value columns that a warp covers in one load, at two a lane.
constexpr int kSweep = 2 * kWarpSize;

static_assert(kWarpSize % kPageTokens == 0, "a tile starts on a page");

/// A float for each of the block's heads, which one load from shared memory fetches.
using PerHead = Packed<float, kHeads>;

/// The keys and values that one row attends to.
template <typename T>
struct Context {
  KvPages<T> cache;
  const int32_t* pages;
  int kv_head;
  int length;
};

/// A softmax-weighted sum over some tokens, before the division.
template <int kMaxDim>
struct Partial {
  float max_score[kHeads];
  float weight_sum[kHeads];
  float acc[kHeads][kMaxDim];
};

template <int kMaxDim>
struct Workspace {
  PerHead queries[kMaxDim];  // times the scale; zero for a head that the block lacks
  PerHead weights[kWarps][kWarpSize];
  Partial<kMaxDim> partials[kWarps];
};

template <typename T>
__device__ void score_token(const Context<T>& context, int position, const PerHead* queries,
                            float (&scores)[kHeads]) {
  const int32_t page = context.pages[position / kPageTokens];
#pragma unroll 4
  for (int first = 0; first < context.cache.head_dim; first += kKeyRun) {
    const auto run =
        context.cache.template load_key<kKeyRun>(page, context.kv_head, position, first);
#pragma unroll
    for (int i = 0; i < kKeyRun; ++i) {
      const float element = widen(run.values[i]);
      const PerHead query = queries[first + i];
#pragma unroll
      for (int h = 0; h < kHeads; ++h) scores[h] += query.values[h] * element;
    }
  }
}

/// sums += weights · values, over the tokens of the tile that begins at `first`.
template <typename T, int kSweeps>
__device__ void add_values(const Context<T>& context, int first, int lane, const PerHead* weights,
                           float (&acc)[kHeads][kSweeps][2]) {
  const int count = min(context.length - first, kWarpSize);
#pragma unroll 2
  for (int token = 0; token < count; ++token) {
    const int position = first + token;
    const PerHead weight = weights[token];
    const int32_t page = context.pages[position / kPageTokens];
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      // Lanes past the head's end repeat its last pair, which nobody reads, and so need no branch.
      const int col = min(sweep * kSweep + 2 * lane, context.cache.head_dim - 2);
      const auto pair = context.cache.template load_value<2>(page, context.kv_head, position, col);
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        acc[h][sweep][0] += weight.values[h] * widen(pair.values[0]);
        acc[h][sweep][1] += weight.values[h] * widen(pair.values[1]);
      }
    }
  }
}

/// One warp's tiles, of which it has at least one.
template <typename T, int kMaxDim>
__device__ void attend_tiles(const Context<T>& context, int warp, int lane,
                             Workspace<kMaxDim>& shared) {
  constexpr int kSweeps = kMaxDim / kSweep;
  float max_score[kHeads];
  float weight_sum[kHeads] = {};  // of this lane's tokens
  float acc[kHeads][kSweeps][2] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) max_score[h] = -INFINITY;

  for (int first = warp * kWarpSize; first < context.length; first += kThreads) {
    const bool has_token = first + lane < context.length;
    float scores[kHeads] = {};
    if (has_token) score_token(context, first + lane, shared.queries, scores);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float score = has_token ? scores[h] : -INFINITY;
      const float new_max = fmaxf(max_score[h], warp_reduce(score, Max{}));
      const float shrink = expf(max_score[h] - new_max);
      const float weight = expf(score - new_max);
      max_score[h] = new_max;
      weight_sum[h] = weight_sum[h] * shrink + weight;
      shared.weights[warp][lane].values[h] = weight;
#pragma unroll
      for (int sweep = 0; sweep < kSweeps; ++sweep) {
        acc[h][sweep][0] *= shrink;
        acc[h][sweep][1] *= shrink;
      }
    }
    __syncwarp();
    add_values(context, first, lane, shared.weights[warp], acc);
    __syncwarp();
  }

  Partial<kMaxDim>& partial = shared.partials[warp];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    const float total = warp_reduce(weight_sum[h], Sum{});
    if (lane == 0) {
      partial.max_score[h] = max_score[h];
      partial.weight_sum[h] = total;
    }
#pragma unroll
    for (int sweep = 0; sweep < kSweeps; ++sweep) {
      partial.acc[h][sweep * kSweep + 2 * lane] = acc[h][sweep][0];
      partial.acc[h][sweep * kSweep + 2 * lane + 1] = acc[h][sweep][1];
    }
  }
}

template <int kMaxDim>
__device__ float merge(const Partial<kMaxDim>* partials, int count, int h, int col) {
  float max_score = -INFINITY;
  for (int i = 0; i < count; ++i) max_score = fmaxf(max_score, partials[i].max_score[h]);
  float sum = 0;
  float weight_sum = 0;
  for (int i = 0; i < count; ++i) {
    const float shrink = expf(partials[i].max_score[h] - max_score);
    sum += partials[i].acc[h][col] * shrink;
    weight_sum += partials[i].weight_sum[h] * shrink;
  }
  return sum / weight_sum;
}

/// The grid is [rows, KV heads, the largest group's query heads / kHeads].
template <typename T, int kMaxDim>
__global__ void __launch_bounds__(kThreads, 2)
    attention_kernel(Turn turn, Batch batch, Rows<const T> queries, const int32_t* first_query,
                     KvPages<T> cache, float scale, Rows<T> out) {
  turn.take();
  static_assert(sizeof(Workspace<kMaxDim>) <= 48 * 1024, "more needs an opt-in");
  Workspace<kMaxDim>& shared = *dynamic_shared<Workspace<kMaxDim>>();
  const auto row = static_cast<int>(blockIdx.x);
  const auto kv_head = static_cast<int>(blockIdx.y);
  const auto thread = static_cast<int>(threadIdx.x);
  const int first_head = first_query[kv_head] + static_cast<int>(blockIdx.z) * kHeads;
  const int heads = min(first_query[kv_head + 1] - first_head, kHeads);
  if (heads <= 0) return;

  const int dim = cache.head_dim;
  const BatchSequence& sequence = sequence_of(batch, row);
  T* result = out[row] + first_head * dim;
  if (sequence.is_padding()) {
    for (int i = thread; i < heads * dim; i += kThreads) store(0.0F, result[i]);
    return;
  }

  const T* query = queries[row] + first_head * dim;
  for (int i = thread; i < kHeads * dim; i += kThreads) {
    shared.queries[i % dim].values[i / dim] = i < heads * dim ? widen(query[i]) * scale : 0.0F;
  }
  __syncthreads();

  const Context<T> context{cache, batch.pages + sequence.first_page, kv_head,
                           sequence.position_of(row) + 1};
  const int busy_warps = min((context.length + kWarpSize - 1) / kWarpSize, kWarps);
  if (thread / kWarpSize < busy_warps) {
    attend_tiles(context, thread / kWarpSize, thread % kWarpSize, shared);
  }
  __syncthreads();

  for (int i = thread; i < heads * dim; i += kThreads) {
    store(merge(shared.partials, busy_warps, i / dim, i % dim), result[i]);
  }
}

template <int kMaxDim>
cudaError_t attend_up_to(cudaStream_t stream, const Batch& batch, TensorView queries,
                         const HeadGroups& groups, const KvCache& cache, float scale,
                         TensorView out) {
  const LaunchShape shape{dim3(out.rows, cache.kv_heads, ceil_div(groups.largest, kHeads)),
                          dim3(kThreads), sizeof(Workspace<kMaxDim>)};
  return with_activation_type(out.type, [&](auto value) {
    using T = decltype(value);
    return launch(attention_kernel<T, kMaxDim>, shape, stream, batch, Rows<const T>(queries),
                  groups.first_query, KvPages<T>(cache), scale, Rows<T>(out));
  });
}

}  // namespace

cudaError_t attend(cudaStream_t stream, const Batch& batch, TensorView queries,
                   const HeadGroups& groups, const KvCache& cache, float scale, TensorView out) {
  if (out.empty()) return cudaSuccess;
  if (!suits_activations(cache, out.type) || cache.head_dim > kMaxHeadDim)
    return cudaErrorInvalidValue;
  const auto run = cache.head_dim <= 64    ? attend_up_to<64>
                   : cache.head_dim <= 128 ? attend_up_to<128>
                                           : attend_up_to<kMaxHeadDim>;
  return run(stream, batch, queries, groups, cache, scale, out);
}

}  // namespace tandem::cuda
