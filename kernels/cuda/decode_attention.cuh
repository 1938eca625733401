#pragma once

// Split-KV attention for the sequences that have one row in a step.
//
// A block takes one split of a context and up to 16 query heads of one KV head, as the rows of its
// GEMMs. Its warps take the pages in turn, each through a ring of its own, and meet only to
// merge. A second kernel merges the splits, always in the same order.

#include "kernels/cuda/decode_splits.cuh"
#include "kernels/cuda/page_tiles.cuh"

namespace tandem::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kMergeThreads = 256;

/// What the first kernel leaves for the second.
template <int kDim>
struct Workspace {
  __device__ PartialRow<kDim>& partial(int index, int head) const {
    return partials[index * query_heads + head];
  }

  PartialRow<kDim>* partials;
  Splits* splits;  // [sequences]
  int query_heads;
};

/// At most 64 KiB a block, so that three fit on an SM of an H100.
template <typename T, int kDim>
union WarpShared {
  static constexpr int kStages = 256 / kDim;

  /// A warp's part of the block's shared memory, with room for only the first `count` stages.
  static constexpr size_t bytes_with(int count) {
    return std::max(count * sizeof(PageTile<T, kDim>), kSquare * sizeof(PartialRow<kDim>));
  }

  PageTile<T, kDim> stages[kStages];
  PartialRow<kDim> partials[kSquare];
};

/// The query heads of one block.
struct Heads {
  int kv_head;
  int first;
  int count;
};

/// Straight from global memory, as each value is needed once. Rows past `count` are zeros.
template <typename T, int kDim>
__device__ void load_queries(const T* heads, int count, LeftSquare (&queries)[kDim / kSquare]) {
#pragma unroll
  for (int k = 0; k < kDim; k += kSquare) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int row = row_of_pair(pair);
      queries[k / kSquare].pairs[pair] =
          row < count
              ? *reinterpret_cast<const uint32_t*>(heads + row * kDim + k + col_of_pair(pair))
              : 0;
    }
  }
}

/// Every kWarps-th page from `first_page` on, which is before `end_page`.
template <typename T, int kDim>
__device__ void attend_pages(const AttentionArguments<T>& arguments, const BatchSequence& sequence,
                             const Heads& heads, int first_page, int end_page, int stages,
                             WarpShared<T, kDim>& shared, OnlineSoftmax<kDim> (&softmax)[1]) {
  const int length = sequence.start + 1;
  const int steps = (end_page - first_page + kWarps - 1) / kWarps;
  const T* query_row = arguments.queries[sequence.first_row];
  PageFetcher<T, kDim, kWarpSize, kWarps> fetcher(arguments.cache, heads.kv_head,
                                                  arguments.batch.pages + sequence.first_page,
                                                  length, first_page);
  const auto fetch = [&](int step) {
    if (step < steps) fetcher.fetch(shared.stages[stage_of(step, stages)]);
    ptx::commit_copies();
  };
  LeftSquare queries[kDim / kSquare];
  load_queries<T, kDim>(query_row + heads.first * kDim, heads.count, queries);
#pragma unroll 1
  for (int step = 0; step < stages; ++step) fetch(step);

  for (int step = 0; step < steps; ++step) {
    wait_for_copies(stages - 1);
    __syncwarp();
    PageTile<T, kDim>* page = &shared.stages[stage_of(step, stages)];
    AccSquare scores[1][1] = {};
    score_pages([&](int /*band*/, int k) { return queries[k / kSquare]; }, page, scores);
    scale_scores(scores[0][0], arguments.scale);
    const int tokens = length - (first_page + step * kWarps) * kPageTokens;
    mask_scores(scores[0][0], tokens, tokens);
    absorb_pages(scores, page, softmax);
    __syncwarp();
    fetch(step + stages);
  }
}

/// The grid is [KV heads * `bands`, most_splits], where a band is 16 query heads.
template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, 3)
    split_kernel(Turn turn, AttentionArguments<T> arguments, int stages, int bands,
                 int target_splits, Workspace<kDim> workspace) {
  turn.take();
  using Shared = WarpShared<T, kDim>;
  const auto shared = [&](int warp) -> Shared& {
    return *reinterpret_cast<Shared*>(dynamic_shared<char>() + warp * Shared::bytes_with(stages));
  };
  const int kv_head = static_cast<int>(blockIdx.x) / bands;
  const int first_head =
      arguments.first_query[kv_head] + static_cast<int>(blockIdx.x) % bands * kSquare;
  const Heads heads{kv_head, first_head,
                    min(arguments.first_query[kv_head + 1] - first_head, kSquare)};
  const Split split =
      find_split<kWarps>(arguments.batch, target_splits, static_cast<int>(blockIdx.y));
  if (split.sequence < 0) return;
  if (split.index == 0 && blockIdx.x == 0 && threadIdx.x == 0) {
    workspace.splits[split.sequence] = split.all;
  }
  const BatchSequence& sequence = arguments.batch.sequences[split.sequence];
  if (sequence.rows != 1 || heads.count <= 0) return;

  const int pages = pages_to_decode(sequence);
  const int first_page = pages * split.index / split.all.count + this_warp();
  const int end_page = pages * (split.index + 1) / split.all.count;
  OnlineSoftmax<kDim> softmax[1];
  if (first_page < end_page) {
    attend_pages(arguments, sequence, heads, first_page, end_page, stages, shared(this_warp()),
                 softmax);
  }
  store_partial_rows(softmax[0], heads.count, shared(this_warp()).partials);
  __syncthreads();

  constexpr int kRowThreads = kDim / kMergeCols;
  const auto thread = static_cast<int>(threadIdx.x);
  for (int row = thread / kRowThreads; row < heads.count; row += kThreads / kRowThreads) {
    MergedCols merged(thread % kRowThreads);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) merged.add(shared(warp).partials[row]);
    const int head = heads.first + row;
    if (split.all.count == 1) {
      merged.store_result(arguments.out[sequence.first_row] + head * kDim);
    } else {
      merged.store_partial(workspace.partial(split.all.first_partial + split.index, head));
    }
  }
}

/// The grid is [sequences, query heads]. Teams of threads take the splits in turn.
template <typename T, int kDim>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(Turn turn, const BatchSequence* sequences, Workspace<kDim> workspace,
                 Rows<T> out) {
  turn.take();
  constexpr int kRowThreads = kDim / kMergeCols;
  constexpr int kTeams = kMergeThreads / kRowThreads;
  __shared__ PartialRow<kDim> of_team[kTeams];
  const int row = sequences[blockIdx.x].first_row;
  const Splits splits = workspace.splits[blockIdx.x];
  if (splits.count == 1) return;

  const auto head = static_cast<int>(blockIdx.y);
  const auto team = static_cast<int>(threadIdx.x / kRowThreads);
  const auto member = static_cast<int>(threadIdx.x % kRowThreads);
  MergedCols own(member);
#pragma unroll 4
  for (int i = team; i < splits.count; i += kTeams) {
    own.add(workspace.partial(splits.first_partial + i, head));
  }
  own.store_partial(of_team[team]);
  __syncthreads();
  if (team != 0) return;

  MergedCols all(member);
#pragma unroll
  for (int i = 0; i < kTeams; ++i) all.add(of_team[i]);
  all.store_result(out[row] + head * kDim);
}

}  // namespace tandem::cuda::decode
