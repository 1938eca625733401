#pragma once

// Split-KV attention for the sequences that have few rows in a step.
//
// A block takes one split of a context and one band of queries, as the rows of its GEMMs. Its warps
// take the pages in turn, each through a ring of its own, and meet only to merge. A second kernel
// merges the splits, always in the same order.

#include "kernels/cuda/decode_splits.cuh"
#include "kernels/cuda/page_tiles.cuh"
#include "kernels/cuda/workspaces.hpp"

namespace tandem::cuda::decode {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kMergeThreads = 256;

/// What the first kernel leaves for the second. A *part* is a KV head, or in MLA one warp's
/// columns.
template <int kDim>
struct Workspace {
  /// The partial results of a band's queries.
  __device__ PartialRow<kDim>* band(Splits all, int bands, int split, int band, int part) const {
    return partials + ((all.first_partial + split * bands + band) * parts + part) * kSquare;
  }

  PartialRow<kDim>* partials;
  Splits* splits;  // [sequences]
  int parts;
  int group;  // the most queries that a part has in a row
};

/// At most 65 KiB a block, so that three fit on an SM of an H100.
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

/// Straight from global memory, as each value is needed once.
template <typename T, int kDim>
__device__ void load_queries(const Rows<const T>& rows, const Band& band,
                             LeftSquare (&queries)[kDim / kSquare]) {
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    const T* head = band.head_in(rows, kDim, row_of_pair(pair)) + col_of_pair(pair);
#pragma unroll
    for (int k = 0; k < kDim; k += kSquare) {
      queries[k / kSquare].pairs[pair] = *reinterpret_cast<const uint32_t*>(head + k);
    }
  }
}

/// Every kWarps-th page from `first_page` on, which is before `end_page`.
template <typename T, int kDim>
__device__ void attend_pages(const AttentionArguments<T>& arguments, const Band& band, int kv_head,
                             int first_page, int end_page, int stages, WarpShared<T, kDim>& shared,
                             OnlineSoftmax<kDim> (&softmax)[1]) {
  const int steps = (end_page - first_page + kWarps - 1) / kWarps;
  const int lengths[] = {band.length_of(row_of_pair(0)), band.length_of(row_of_pair(1))};
  PageFetcher<T, kDim, kWarpSize, kWarps> fetcher(arguments.cache, kv_head, band.pages,
                                                  band.length_of(kSquare - 1), first_page);
  const auto fetch = [&](int step) {
    if (step < steps) fetcher.fetch(shared.stages[stage_of(step, stages)]);
    ptx::commit_copies();
  };
  LeftSquare queries[kDim / kSquare];
  load_queries<T, kDim>(arguments.queries, band, queries);
#pragma unroll 1
  for (int step = 0; step < stages; ++step) fetch(step);

  for (int step = 0; step < steps; ++step) {
    wait_for_copies(stages - 1);
    PageTile<T, kDim>* page = &shared.stages[stage_of(step, stages)];
    fetcher.finish(*page);
    __syncwarp();
    AccSquare scores[1][1] = {};
    score_pages([&](int /*band*/, int k) { return queries[k / kSquare]; }, page, scores);
    scale_scores(scores[0][0], arguments.scale);
    const int before = (first_page + step * kWarps) * kPageTokens;
    mask_scores(scores[0][0], lengths[0] - before, lengths[1] - before);
    absorb_pages(scores, page, softmax);
    __syncwarp();
    fetch(step + stages);
  }
}

/// The grid is [most_splits, KV heads].
template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, kDim > 128 ? 2 : 3)
    split_kernel(Turn turn, AttentionArguments<T> arguments, int stages, int target,
                 Workspace<kDim> workspace) {
  turn.take();
  using Shared = WarpShared<T, kDim>;
  const auto shared = [&](int warp) -> Shared& {
    return *reinterpret_cast<Shared*>(dynamic_shared<char>() + warp * Shared::bytes_with(stages));
  };
  const auto kv_head = static_cast<int>(blockIdx.y);
  const Split split =
      find_split<kWarps>(arguments.batch, workspace.group, target, static_cast<int>(blockIdx.x));
  if (split.sequence < 0) return;
  if (split.index == 0 && split.band == 0 && kv_head == 0 && threadIdx.x == 0) {
    workspace.splits[split.sequence] = split.all;
  }
  const BatchSequence& sequence = arguments.batch.sequences[split.sequence];
  const int first_head = arguments.first_query[kv_head];
  const Band band = Band::of_sequence(arguments.batch, sequence, split.band * kSquare, first_head,
                                      arguments.first_query[kv_head + 1] - first_head);
  if (band.count <= 0) return;

  const int pages = pages_to_decode(sequence);
  const int first_page = pages * split.index / split.all.count + this_warp();
  const int end_page = pages * (split.index + 1) / split.all.count;
  OnlineSoftmax<kDim> softmax[1];
  if (first_page < end_page) {
    attend_pages(arguments, band, kv_head, first_page, end_page, stages, shared(this_warp()),
                 softmax);
  }
  store_partial_rows(softmax[0], band.count, shared(this_warp()).partials);
  __syncthreads();

  constexpr int kRowThreads = kDim / kMergeCols;
  const auto thread = static_cast<int>(threadIdx.x);
  for (int query = thread / kRowThreads; query < band.count; query += kThreads / kRowThreads) {
    MergedCols merged(thread % kRowThreads);
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) merged.add(shared(warp).partials[query]);
    if (split.all.count == 1) {
      merged.store_result(band.head_in(arguments.out, kDim, query));
    } else {
      merged.store_partial(workspace.band(split.all, bands_of(sequence, workspace.group),
                                          split.index, split.band, kv_head)[query]);
    }
  }
}

/// By the whole block, for one query. Teams of threads take the splits in turn.
template <typename T, int kDim, typename Partial>
__device__ void merge_splits(int count, Partial partial, T* out) {
  constexpr int kRowThreads = kDim / kMergeCols;
  constexpr int kTeams = kMergeThreads / kRowThreads;
  __shared__ PartialRow<kDim> of_team[kTeams];
  const auto team = static_cast<int>(threadIdx.x / kRowThreads);
  const auto member = static_cast<int>(threadIdx.x % kRowThreads);
  MergedCols own(member);
#pragma unroll 4
  for (int i = team; i < count; i += kTeams) own.add(partial(i));
  own.store_partial(of_team[team]);
  __syncthreads();
  if (team == 0) {
    MergedCols all(member);
#pragma unroll
    for (int i = 0; i < kTeams; ++i) all.add(of_team[i]);
    all.store_result(out);
  }
  __syncthreads();  // the next call writes `of_team` again
}

/// The grid is [sequences, parts * group, blocks that share a sequence's rows]. With as many
/// sequences as rows, as in a graph, it is [rows, parts * group]. `first_query` is as in
/// HeadGroups, or null if each head of `out` has all the parts, side by side.
template <typename T, int kDim>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(Turn turn, Batch batch, const int32_t* first_query, Workspace<kDim> workspace,
                 Rows<T> out) {
  turn.take();
  const bool by_row = batch.row_count == batch.sequence_count;
  const auto block = static_cast<int>(blockIdx.x);
  const int index = by_row ? batch.sequence_of_row[block] : block;
  const BatchSequence& sequence = batch.sequences[index];
  const int bands = bands_of(sequence, workspace.group);
  if (bands == 0) return;
  const Splits all = workspace.splits[index];
  const int part = static_cast<int>(blockIdx.y) / workspace.group;
  const int member = static_cast<int>(blockIdx.y) % workspace.group;
  const bool grouped = first_query != nullptr;
  const int group = grouped ? first_query[part + 1] - first_query[part] : workspace.group;
  if (all.count == 1 || member >= group) return;

  const int head = grouped ? first_query[part] + member : member * workspace.parts + part;
  const int first = by_row ? block - sequence.first_row : static_cast<int>(blockIdx.z);
  const int step = by_row ? sequence.rows : static_cast<int>(gridDim.z);
  for (int row = first; row < sequence.rows; row += step) {
    const int query = row * group + member;
    const auto partial = [&](int split) -> const PartialRow<kDim>& {
      return workspace.band(all, bands, split, query / kSquare, part)[query % kSquare];
    };
    merge_splits<T, kDim>(all.count, partial, out[sequence.first_row + row] + head * kDim);
  }
}

/// Lays the workspace out in `memory`.
template <int kDim>
Workspace<kDim> workspace_in(void* memory, size_t partial_bytes, int parts, int group) {
  static_assert(sizeof(PartialRow<kDim>) == partial_row_bytes(kDim) &&
                sizeof(Splits) == kSplitsBytes);
  void* splits = static_cast<std::byte*>(memory) + partial_bytes;
  return {static_cast<PartialRow<kDim>*>(memory), static_cast<Splits*>(splits), parts, group};
}

template <typename T, int kDim>
cudaError_t merge(cudaStream_t stream, const Batch& batch, const int32_t* first_query,
                  const Workspace<kDim>& workspace, Rows<T> out) {
  // Many sequences leave few splits for each, and then blocks for more rows would only be idle.
  const int sharers = batch.row_count == batch.sequence_count
                          ? 1
                          : std::clamp(128 / batch.sequence_count, 1, 1 + kMaxDraftTokens);
  const dim3 grid(batch.sequence_count, workspace.parts * workspace.group, sharers);
  return launch(merge_kernel<T, kDim>, {grid, dim3(kMergeThreads)}, stream, batch, first_query,
                workspace, out);
}

}  // namespace tandem::cuda::decode
