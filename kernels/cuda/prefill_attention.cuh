#pragma once

// Flash attention for the sequences that have many rows in a step.
// A block takes one tile of queries, and streams the context past it through a ring of stages.

#include "kernels/cuda/page_tiles.cuh"
#include "kernels/cuda/query_tile.cuh"

namespace tandem::cuda::prefill {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
/// With one band of 16 queries a warp, loads from shared memory would outlast the GEMMs. But
/// with heads of 256 the registers hold no more.
template <int kDim>
inline constexpr int kBands = kDim > 128 ? 1 : 2;
template <int kDim>
inline constexpr int kWarpQueries = kBands<kDim>* kSquare;
template <int kDim>
inline constexpr int kTileQueries = kWarps* kWarpQueries<kDim>;

template <int kDim>
using Tile = QueryTile<kTileQueries<kDim>>;

/// At most 80 KiB. A launch may have room for only the first stages.
template <typename T, int kDim>
struct Shared {
  static constexpr int kStages = 3;
  static constexpr int kStagePages = 256 / kDim;

  ColumnTile<T, kTileQueries<kDim>, kDim> queries;  // and in the end the results
  PageTile<T, kDim> stages[kStages][kStagePages];
};

/// Deals out the runs of this warp's queries, calling `visit(query, run)` for this lane's. Taking
/// 8 queries by 4 runs at a time avoids bank conflicts, and moves whole sectors of global memory.
template <int kDim, typename Visit>
__device__ void for_warp_runs(Visit visit) {
#pragma unroll
  for (int query = 0; query < kWarpQueries<kDim>; query += 8) {
#pragma unroll
    for (int run = 0; run < kDim / kRunValues; run += 4) {
      visit(this_warp() * kWarpQueries<kDim> + query + this_lane() % 8, run + this_lane() / 8);
    }
  }
}

template <typename T, int kDim>
__device__ void attend_context(const AttentionArguments<T>& arguments, const Tile<kDim>& tile,
                               int kv_head, int stages, Shared<T, kDim>& shared,
                               OnlineSoftmax<kDim> (&softmax)[kBands<kDim>]) {
  constexpr int kPages = Shared<T, kDim>::kStagePages;
  constexpr int kStageTokens = kPages * kPageTokens;
  constexpr int kTeam = kThreads / kPages;
  const int length = tile.length_of(kTileQueries<kDim> - 1);
  const auto team = static_cast<int>(threadIdx.x / kTeam);
  PageFetcher<T, kDim, kTeam, kPages> fetcher(arguments.cache, kv_head, tile.pages, length, team);
  const auto fetch = [&](int step) {
    if (step * kStageTokens < length) fetcher.fetch(shared.stages[stage_of(step, stages)][team]);
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < stages - 1; ++step) fetch(step);

  const int first_query = this_warp() * kWarpQueries<kDim>;
  const int seen_by_all = tile.length_of(first_query);
  const int seen_by_any =
      first_query < tile.count ? tile.length_of(first_query + kWarpQueries<kDim> - 1) : 0;
  int lengths[kBands<kDim>][2];
#pragma unroll
  for (int i = 0; i < 2 * kBands<kDim>; ++i) {
    lengths[i / 2][i % 2] = tile.length_of(first_query + i / 2 * kSquare + row_of_pair(i % 2));
  }

  for (int step = 0; step * kStageTokens < length; ++step) {
    PageTile<T, kDim>* pages = shared.stages[stage_of(step, stages)];
    if (stages == 1) {  // the SM's other block multiplies meanwhile
      __syncthreads();
      fetch(step);
    }
    wait_for_copies(max(stages - 2, 0));
    fetcher.finish(pages[team]);
    __syncthreads();  // this step's stage is whole, and the last one's is free
    if (stages != 1) fetch(step + stages - 1);
    const int first_token = step * kStageTokens;
    if (first_token >= seen_by_any) continue;

    AccSquare scores[kBands<kDim>][kPages] = {};
    const auto query = [&](int band, int k) {
      return load_left(shared.queries, first_query + band * kSquare, k);
    };
    score_pages(query, pages, scores);
#pragma unroll
    for (int i = 0; i < kBands<kDim> * kPages; ++i) {
      scale_scores(scores[i / kPages][i % kPages], arguments.scale);
    }
    if (first_token + kStageTokens > seen_by_all) {
#pragma unroll
      for (int i = 0; i < kBands<kDim> * kPages; ++i) {
        const int band = i / kPages;
        const int before = first_token + i % kPages * kPageTokens;
        mask_scores(scores[band][i % kPages], lengths[band][0] - before, lengths[band][1] - before);
      }
    }
    absorb_pages(scores, pages, softmax);
  }
}

/// The grid is [KV heads, tiles]. The last tiles, whose contexts are the longest, start first.
template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads)
    attention_kernel(Turn turn, AttentionArguments<T> arguments, int stages) {
  turn.take();
  Shared<T, kDim>& shared = *dynamic_shared<Shared<T, kDim>>();
  const auto kv_head = static_cast<int>(blockIdx.x);
  const int first_head = arguments.first_query[kv_head];
  const Tile<kDim> tile =
      Tile<kDim>::of_prefill(arguments.batch, static_cast<int>(gridDim.y - 1 - blockIdx.y),
                             first_head, arguments.first_query[kv_head + 1] - first_head);
  if (tile.count <= 0) return;

  // These copies join the group of the first stage.
  for_warp_runs<kDim>([&](int query, int run) {
    ptx::copy_async(&shared.queries.at(query, run),
                    tile.head_in(arguments.queries, kDim, query) + run * kRunValues, true);
  });
  OnlineSoftmax<kDim> softmax[kBands<kDim>];
  attend_context(arguments, tile, kv_head, stages, shared, softmax);
  if (this_warp() * kWarpQueries<kDim> >= tile.count) return;

  // By way of the warp's own queries, so that whole runs go to global memory.
  __syncwarp();
#pragma unroll
  for (int band = 0; band < kBands<kDim>; ++band) {
    softmax[band].normalise();
#pragma unroll
    for (int n = 0; n < kDim; n += kSquare) {
      store_square(round_square<T>(softmax[band].acc[n / kSquare]), shared.queries,
                   this_warp() * kWarpQueries<kDim> + band * kSquare, n);
    }
  }
  __syncwarp();
  for_warp_runs<kDim>([&](int query, int run) {
    if (query >= tile.count) return;
    reinterpret_cast<uint4*>(tile.head_in(arguments.out, kDim, query))[run] =
        reinterpret_cast<const uint4&>(shared.queries.at(query, run));
  });
}

}  // namespace tandem::cuda::prefill
