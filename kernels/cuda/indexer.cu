// DeepSeek's indexer: its cache store, its scores, and its choice of tokens.

#include "kernels/cuda/kv_pages.cuh"
#include "kernels/cuda/mla.hpp"
#include "kernels/cuda/tiles.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kChoosingWarps = 16;
constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;

static_assert(kThreads >= kMaxIndexDim);

__device__ int visible_from(const Batch& batch, int row) {
  const BatchSequence& sequence = sequence_of(batch, row);
  return sequence.is_padding() ? 0 : sequence.position_of(row) + 1;
}

/// A block for each row, and a thread for each value of its key.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    rotate_index_kernel(Turn turn, Batch batch, Rows<T> queries, Rows<const T> keys,
                        Indexer indexer, MlaPages<T> cache) {
  turn.take();
  __shared__ float normed[kMaxIndexDim];
  __shared__ float sines[kMaxIndexDim / 2];
  __shared__ float cosines[kMaxIndexDim / 2];
  const auto row = static_cast<int>(blockIdx.x);
  const auto i = static_cast<int>(threadIdx.x);
  const int position = visible_from(batch, row) - 1;
  if (position < 0) return;
  const int dim = cache.head_dim;
  const int half = indexer.rotary_dim / 2;
  if (i < half) {
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(position) * indexer.frequencies[i], &sine, &cosine);
    sines[i] = sine;
    cosines[i] = cosine;
  }

  const float value = i < dim ? widen(keys[row][i]) : 0.0F;
  const float mean = block_reduce(value, Sum{}) / dim;
  const float centred = i < dim ? value - mean : 0.0F;
  const float scale =
      1 / sqrtf(block_reduce(centred * centred, Sum{}) / dim + indexer.norm_epsilon);
  if (i < dim) normed[i] = centred * scale * indexer.norm_weight[i] + indexer.norm_bias[i];
  __syncthreads();

  const auto rotate = [&](int pair, float a, float b, auto& first, auto& second) {
    store(indexer.amplitude * (a * cosines[pair] - b * sines[pair]), first);
    store(indexer.amplitude * (b * cosines[pair] + a * sines[pair]), second);
  };
  if (i < half) rotate(i, normed[i], normed[i + half], normed[i], normed[i + half]);
  __syncthreads();
  const int32_t page = batch.pages[sequence_of(batch, row).first_page + position / kPageTokens];
  if (!cache.float8) {
    if (i < dim) store(normed[i], cache.key(page, position)[cache.key_index(i)]);
  } else if (this_warp() == 0) {
    cache.codes(page, position).store(normed, dim, 0, 0);
  }
  for (int n = i; n < indexer.heads * half; n += kThreads) {
    T* query = queries[row] + n / half * dim + n % half;
    rotate(n % half, widen(query[0]), widen(query[half]), query[0], query[half]);
  }
}

/// The grid is [rows, blocks that share a row's pages]. A warp multiplies a page's keys, straight
/// from global memory, by all the row's heads.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    score_kernel(Turn turn, Batch batch, int first_row, Rows<const T> queries,
                 Rows<const T> weights, Indexer indexer, MlaPages<T> cache,
                 IndexWorkspace workspace) {
  turn.take();
  __shared__ ColumnTile<T, kMaxIndexHeads, kMaxIndexDim> heads;
  __shared__ float head_weights[kMaxIndexHeads];
  const int row = first_row + static_cast<int>(blockIdx.x);
  const int visible = visible_from(batch, row);
  const int first_page = static_cast<int>(blockIdx.y) * kWarps;
  if (visible <= indexer.top || first_page * kPageTokens >= visible) return;
  const int dim = cache.head_dim;
  const auto padded = static_cast<int>(round_up(indexer.heads, kSquare));
  for (auto n = static_cast<int>(threadIdx.x); n < padded * dim; n += kThreads) {
    const bool exists = n / dim < indexer.heads;
    store(exists ? widen(queries[row][n]) : 0.0F,
          heads.at(n / dim, n % dim / kRunValues).values[n % kRunValues]);
    if (n % dim == 0) head_weights[n / dim] = exists ? widen(weights[row][n / dim]) : 0.0F;
  }
  __syncthreads();

  const int32_t* pages = batch.pages + sequence_of(batch, row).first_page;
  float* scores = workspace.scores + blockIdx.x * workspace.context;
  const int step = static_cast<int>(gridDim.y) * kWarps;
  for (int page = first_page + this_warp(); page * kPageTokens < visible; page += step) {
    const auto token_of = [&](int pair) { return page * kPageTokens + row_of_pair(pair); };
    LeftSquare keys[kMaxIndexDim / kSquare] = {};
#pragma unroll
    for (int n = 0; n < kMaxIndexDim / kSquare * kPairs; ++n) {
      const int col = n / kPairs * kSquare + col_of_pair(n % kPairs);
      if (col >= dim || token_of(n % kPairs) >= visible) continue;
      const Packed<T, 2> pair = cache.template load<2>(pages[page], token_of(n % kPairs), col);
      memcpy(&keys[n / kPairs].pairs[n % kPairs], &pair, sizeof pair);
    }
    float sums[2] = {};
    for (int head = 0; head < padded; head += kSquare) {
      AccSquare products = {};
#pragma unroll
      for (int k = 0; k < kMaxIndexDim; k += kSquare) {
        if (k < dim) multiply_add<T>(keys[k / kSquare], load_right(heads, head, k), products);
      }
#pragma unroll
      for (int n = 0; n < 2 * kPairs; ++n) {
        sums[n / 2 % 2] += head_weights[head + col_of_pair(n / 2) + n % 2] *
                           fmaxf(products.at(n / 2, n % 2), 0.0F);
      }
    }
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const float score = row_reduce(sums[pair], Sum{});
      if (col_of_pair(0) == 0 && token_of(pair) < visible) scores[token_of(pair)] = score;
    }
  }
}

/// The order_key of the last score to be chosen, and how many with that key are.
struct Threshold {
  uint32_t key;
  int ties;
};

/// A radix select, by the whole block.
__device__ Threshold find_threshold(const float* scores, int count, int top) {
  __shared__ unsigned counts[kDigits];
  __shared__ Threshold found;
  const auto thread = static_cast<int>(threadIdx.x);
  Threshold so_far{0, top};
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    for (int digit = thread; digit < kDigits; digit += kChoosingWarps * kWarpSize)
      counts[digit] = 0;
    __syncthreads();
    for (int i = thread; i < count; i += kChoosingWarps * kWarpSize) {
      const uint32_t digit = (order_key(scores[i]) ^ so_far.key) >> shift;
      if (digit < kDigits) atomicAdd(&counts[digit], 1U);
    }
    __syncthreads();
    if (this_warp() == 0) {
      constexpr int kEach = kDigits / kWarpSize;
      int digit = kDigits - 1 - this_lane() * kEach;
      int own = 0;
      for (int i = 0; i < kEach; ++i)
        own += static_cast<int>(counts[digit - (i + this_lane()) % kEach]);
      int left = so_far.ties - (warp_prefix_sum(own) - own);
      if (left > 0 && left <= own) {
        for (; left > static_cast<int>(counts[digit]); --digit)
          left -= static_cast<int>(counts[digit]);
        found = {so_far.key | static_cast<uint32_t>(digit) << shift, left};
      }
    }
    __syncthreads();
    so_far = found;
  }
  return so_far;
}

/// A block for each row, which becomes a sequence of its own that lists its tokens in order.
__global__ void __launch_bounds__(kChoosingWarps* kWarpSize)
    choose_kernel(Turn turn, Batch batch, int first_row, int top, IndexWorkspace workspace) {
  turn.take();
  __shared__ int above_in[kChoosingWarps];
  __shared__ int tied_in[kChoosingWarps];
  const auto index = static_cast<int>(blockIdx.x);
  const BatchSequence& sequence = sequence_of(batch, first_row + index);
  const int visible = visible_from(batch, first_row + index);
  if (threadIdx.x == 0) {
    BatchSequence own{};
    own.slot = sequence.slot;
    own.first_row = workspace.sequence_of_row[index] = index;
    own.rows = 1;
    own.start = max(min(visible, top) - 1, 0);
    own.first_page = index * top;
    workspace.sequences[index] = own;
  }
  const auto list = [&](int place, int token) {
    workspace.tokens[index * top + place] =
        batch.pages[sequence.first_page + token / kPageTokens] * kPageTokens + token % kPageTokens;
  };
  if (visible <= top) {
    for (auto i = static_cast<int>(threadIdx.x); i < visible; i += kChoosingWarps * kWarpSize)
      list(i, i);
    return;
  }

  const float* scores = workspace.scores + index * workspace.context;
  const Threshold last = find_threshold(scores, visible, top);
  const auto share = static_cast<int>(round_up(ceil_div(visible, kChoosingWarps), kWarpSize));
  // Counts the warp's share of the tokens, on from those before it.
  const auto scan = [&](int& above, int& tied, bool listing) {
    for (int first = this_warp() * share; first < min((this_warp() + 1) * share, visible);
         first += kWarpSize) {
      const int token = first + this_lane();
      const uint32_t key = token < visible ? order_key(scores[token]) : 0;
      const unsigned are_above = __ballot_sync(kWholeWarp, key > last.key);
      const unsigned are_tied = __ballot_sync(kWholeWarp, token < visible && key == last.key);
      const unsigned earlier = (1U << this_lane()) - 1;
      const int ties = tied + __popc(are_tied & earlier);
      if (listing && token < visible && (key > last.key || (key == last.key && ties < last.ties))) {
        list(above + __popc(are_above & earlier) + min(ties, last.ties), token);
      }
      above += __popc(are_above);
      tied += __popc(are_tied);
    }
  };
  int above = 0;
  int tied = 0;
  scan(above, tied, false);
  if (this_lane() == 0) {
    above_in[this_warp()] = above;
    tied_in[this_warp()] = tied;
  }
  __syncthreads();
  above = tied = 0;
  for (int warp = 0; warp < this_warp(); ++warp) {
    above += above_in[warp];
    tied += tied_in[warp];
  }
  scan(above, tied, true);
}

}  // namespace

cudaError_t rotate_and_store_index(cudaStream_t stream, const Batch& batch, TensorView queries,
                                   TensorView keys, const Indexer& indexer) {
  if (queries.empty()) return cudaSuccess;
  return with_activation_type(keys.type, [&](auto value) {
    using T = decltype(value);
    return launch(rotate_index_kernel<T>, {dim3(queries.rows), dim3(kThreads)}, stream, batch,
                  Rows<T>(queries), Rows<const T>(keys), indexer, MlaPages<T>(indexer.keys));
  });
}

cudaError_t choose_tokens(cudaStream_t stream, const Batch& batch, Range rows, TensorView queries,
                          TensorView weights, const Indexer& indexer,
                          const IndexWorkspace& workspace, int sm_count) {
  const auto first_row = static_cast<int>(rows.begin);
  const cudaError_t status = with_activation_type(queries.type, [&](auto value) {
    using T = decltype(value);
    const dim3 grid(rows.size(), ceil_div(4 * sm_count, rows.size()));
    return launch(score_kernel<T>, {grid, dim3(kThreads)}, stream, batch, first_row,
                  Rows<const T>(queries), Rows<const T>(weights), indexer,
                  MlaPages<T>(indexer.keys), workspace);
  });
  if (status != cudaSuccess) return status;
  return launch(choose_kernel, {dim3(rows.size()), dim3(kChoosingWarps * kWarpSize)}, stream, batch,
                first_row, indexer.top, workspace);
}

}  // namespace tandem::cuda
