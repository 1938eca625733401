// A block takes 64 rows of one head, with the queries in registers, and streams its split of a
// window past them through a ring of stages. Its softmax goes on where the last window's stopped.

#include <numbers>

#include "kernels/cuda/expanded_mla.hpp"
#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/page_tiles.cuh"
#include "kernels/cuda/stack_gemm.cuh"

namespace tandem::cuda {
namespace {

constexpr int kLatent = ExpandedMlaWorkspace::kLatent;
constexpr int kRotary = ExpandedMlaWorkspace::kRotary;
constexpr int kHead = ExpandedMlaWorkspace::kHead;
constexpr int kThreads = kExpandedTileRows / kSquare * kWarpSize;
constexpr int kStagePages = 2;
constexpr int kStageTokens = kStagePages * kPageTokens;
constexpr int kStages = 3;

using Partial = PartialRow<kHead>;
static_assert(sizeof(Partial) == partial_row_bytes(kHead));

template <typename T>
struct ExpandedPage {
  using Value = T;
  static constexpr int kKeyDim = kHead + kRotary;

  SwizzledTile<T, kPageTokens, kKeyDim> keys;
  SwizzledTile<T, kPageTokens, kHead> values;
};

template <typename T>
using ExpandedStage = ExpandedPage<T>[kStagePages];

template <typename T>
struct Window {
  Rows<const T> queries;
  Rows<const T> latents;
  Rows<const T> expanded;
  int rows;
  int tokens;
  int seen;      // the tokens that the first row sees, if there are enough
  bool resumes;  // whether an earlier window has left partial results
  float scale;   // times log2(e)
  Partial* partials;
};

/// Eight threads take each token. Those from `end` on become zeros.
template <typename T>
__device__ void fetch_page(const Window<T>& window, int first, int end, ExpandedPage<T>& page) {
  constexpr int kTeam = kThreads / kPageTokens;
  constexpr int kHeadRuns = kHead / kRunValues;
  static_assert(kRotary == kTeam * kRunValues);
  const auto token = static_cast<int>(threadIdx.x / kTeam);
  const auto member = static_cast<int>(threadIdx.x % kTeam);
  const bool wanted = first + token < end;
  const int row = min(first + token, end - 1);
  const T* key = window.expanded[row] + blockIdx.y * 2 * kHead;
#pragma unroll
  for (int skip = 0; skip < kHeadRuns; skip += kTeam) {
    const int run = skip + member;
    ptx::copy_async(&page.keys.at(token, run), key + run * kRunValues, wanted);
    ptx::copy_async(&page.values.at(token, run), key + kHead + run * kRunValues, wanted);
  }
  ptx::copy_async(&page.keys.at(token, kHeadRuns + member),
                  window.latents[row] + kLatent + member * kRunValues, wanted);
}

/// The grid is [tiles, heads, splits]. The last tiles, whose contexts are the longest, start first.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    expanded_kernel(Turn turn, Window<T> window, int stages) {
  turn.take();
  constexpr int kKeyDim = ExpandedPage<T>::kKeyDim;
  ExpandedStage<T>* ring = dynamic_shared<ExpandedStage<T>>();
  const auto length_of = [&](int row) {
    return max(min(window.seen + min(row, window.rows - 1), window.tokens), 0);
  };
  const int top = static_cast<int>(gridDim.x - 1 - blockIdx.x) * kExpandedTileRows;
  const int length = length_of(top + kExpandedTileRows - 1);
  const unsigned steps = (length + kStageTokens - 1) / kStageTokens;
  const auto first_step = static_cast<int>(steps * blockIdx.z / gridDim.z);
  const auto end_step = static_cast<int>(steps * (blockIdx.z + 1) / gridDim.z);
  if (window.resumes && first_step == end_step) return;
  const auto fetch = [&](int step) {
#pragma unroll
    for (int page = 0; page < kStagePages && step < end_step; ++page) {
      fetch_page(window, step * kStageTokens + page * kPageTokens, length,
                 ring[stage_of(step, stages)][page]);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int ahead = 0; ahead < stages - 1; ++ahead) fetch(first_step + ahead);

  const int first_row = top + this_warp() * kSquare;
  const int own_rows = window.rows - first_row;
  LeftSquare queries[kKeyDim / kSquare];
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    const T* query = window.queries[min(first_row + row_of_pair(pair), window.rows - 1)] +
                     blockIdx.y * kKeyDim + col_of_pair(pair);
#pragma unroll
    for (int k = 0; k < kKeyDim; k += kSquare) {
      queries[k / kSquare].pairs[pair] = *reinterpret_cast<const uint32_t*>(query + k);
    }
  }
  Partial* partials =
      window.partials + (blockIdx.z * gridDim.y + blockIdx.y) * window.rows + first_row;
  OnlineSoftmax<kHead> softmax[1];
  if (window.resumes) load_partial_rows(partials, own_rows, softmax[0]);

  const int seen_by_all = length_of(first_row);
  const int seen_by_any = own_rows > 0 ? length_of(first_row + kSquare - 1) : 0;
  const int lengths[] = {length_of(first_row + row_of_pair(0)),
                         length_of(first_row + row_of_pair(1))};
  for (int step = first_step; step < end_step; ++step) {
    wait_for_copies(stages - 2);
    __syncthreads();  // this step's stage is whole, and the last one's is free
    fetch(step + stages - 1);
    const int first_token = step * kStageTokens;
    if (first_token >= seen_by_any) continue;

    ExpandedPage<T>* pages = ring[stage_of(step, stages)];
    AccSquare scores[1][kStagePages] = {};
    score_pages([&](int /*band*/, int k) { return queries[k / kSquare]; }, pages, scores);
#pragma unroll
    for (int page = 0; page < kStagePages; ++page) {
      scale_scores(scores[0][page], window.scale);
      const int before = first_token + page * kPageTokens;
      if (before + kPageTokens > seen_by_all) {
        mask_scores(scores[0][page], lengths[0] - before, lengths[1] - before);
      }
    }
    absorb_pages(scores, pages, softmax);
  }
  store_partial_rows(softmax[0], own_rows, partials);
}

/// Over [heads × kHead, kLatent]. `to` begins at this half of the first head's rows.
template <typename T, typename W>
struct CopyHalf {
  __device__ void operator()(int row, int64_t col) const {
    const int head = row / kHead;
    const int output = row % kHead;
    const auto input = static_cast<int>(col);
    store(weight_value<T, W>(from, head, transposed ? input : output, transposed ? output : input),
          to[2 * head * kHead + output][col]);
  }

  WeightStack from;
  bool transposed;
  Rows<T> to;
};

/// Over [tokens, runs].
template <typename T>
struct GatherLatent {
  __device__ void operator()(int row, int64_t run) const {
    const int token = first_token + row;
    reinterpret_cast<ValueRun<T>*>(to[row])[run] = cache.template load<kRunValues>(
        pages[token / kPageTokens], token, static_cast<int>(run) * kRunValues);
  }

  MlaPages<T> cache;
  const int32_t* pages;
  int first_token;
  Rows<T> to;
};

/// Over [rows, heads × kHead / kMergeCols].
template <typename T>
struct MergeWindows {
  __device__ void operator()(int row, int64_t col) const {
    const auto head = static_cast<int>(col / (kHead / kMergeCols));
    MergedCols merged(static_cast<int>(col % (kHead / kMergeCols)));
    for (int split = 0; split < splits; ++split) {
      merged.add(partials[(split * heads + head) * rows + row]);
    }
    merged.store_result(out[row] + head * kHead);
  }

  const Partial* partials;
  int splits;
  int heads;
  int rows;
  Rows<T> out;
};

}  // namespace

cudaError_t prepare_expanded_mla() {
  const auto allow = [](auto value) {
    using T = decltype(value);
    return cudaFuncSetAttribute(expanded_kernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                kStages * sizeof(ExpandedStage<T>));
  };
  const cudaError_t status = allow(__nv_bfloat16{});
  return status != cudaSuccess ? status : allow(__half{});
}

cudaError_t join_up_projection(cudaStream_t stream, const WeightStack& keys,
                               const WeightStack& values, TensorView to) {
  const auto copy = [&](const WeightStack& from, bool is_keys) {
    return with_weight_type(to.type, from.type, [&](auto value, auto weight) {
      using T = decltype(value);
      const Rows<T> half(to.slice_rows({is_keys ? 0 : kHead, to.rows}));
      return for_each(stream, from.count * kHead, kLatent,
                      CopyHalf<T, decltype(weight)>{from, is_keys, half});
    });
  };
  const cudaError_t status = copy(keys, true);
  return status != cudaSuccess ? status : copy(values, false);
}

cudaError_t gather_latents(cudaStream_t stream, const KvCache& cache, const int32_t* pages,
                           int first_token, TensorView to) {
  return with_activation_type(to.type, [&](auto value) {
    using T = decltype(value);
    return for_each(stream, to.rows, to.cols / kRunValues,
                    GatherLatent<T>{MlaPages<T>(cache), pages, first_token, Rows<T>(to)});
  });
}

cudaError_t attend_window(cudaStream_t stream, const ExpandedChunk& chunk, int first_token,
                          TensorView latents, TensorView expanded, Multiprocessors sms) {
  return with_activation_type(chunk.out.type, [&](auto value) {
    using T = decltype(value);
    const Window<T> window{Rows<const T>(chunk.queries),
                           Rows<const T>(latents),
                           Rows<const T>(expanded),
                           static_cast<int>(chunk.out.rows),
                           static_cast<int>(latents.rows),
                           chunk.start + 1 - first_token,
                           first_token > 0,
                           chunk.scale * std::numbers::log2e_v<float>,
                           static_cast<Partial*>(chunk.partials)};
    const int stages = std::max(sms.stages_for(sizeof(ExpandedStage<T>), 0, kStages), 2);
    const dim3 grid(ceil_div(window.rows, kExpandedTileRows), chunk.heads, chunk.splits);
    return launch(expanded_kernel<T>, {grid, dim3(kThreads), stages * sizeof(ExpandedStage<T>)},
                  stream, window, stages);
  });
}

cudaError_t merge_windows(cudaStream_t stream, const ExpandedChunk& chunk) {
  return with_activation_type(chunk.out.type, [&](auto value) {
    using T = decltype(value);
    return for_each(
        stream, chunk.out.rows, chunk.heads * kHead / kMergeCols,
        MergeWindows<T>{static_cast<const Partial*>(chunk.partials), chunk.splits, chunk.heads,
                        static_cast<int>(chunk.out.rows), Rows<T>(chunk.out)});
  });
}

}  // namespace tandem::cuda
