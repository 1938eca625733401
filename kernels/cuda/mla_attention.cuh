#pragma once

// Absorbed MLA on tensor cores. All heads share one key, which is also the value.
//
// A band of 16 queries has 16 x 512 accumulators, more than one warp can hold. So the warps of a
// block all take the same queries and pages, and each takes a quarter of the columns: of the
// queries and the accumulators, in registers, and of the pages, through a ring of its own. They
// meet once a page, to add up their parts of the scores. That leaves shared memory to the pages, on
// cards that have little.

#include "kernels/cuda/decode_attention.cuh"
#include "kernels/cuda/mla.hpp"
#include "kernels/cuda/query_tile.cuh"

namespace tandem::cuda::latent {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kPrefillBands = 2;
/// A split's partial results are as large as two pages, so it should read several.
inline constexpr int kSplitPageStep = 4;

static_assert(kMaxRotaryDim == kWarps * kSquare, "a warp takes one square of the rotary part");

template <typename T>
struct Arguments {
  Batch batch;
  Rows<const T> absorbed;
  Rows<const T> queries;
  int heads;
  int query_dim;
  MlaPages<T> cache;
  float scale;  // times log2(e)
  Rows<T> out;
  int most_rows;  // a sequence with more is left out
};

/// One warp's columns of a page: `kCols` of the latent, then a square of the rotary part.
template <typename T, int kCols>
using PageSlice = ColumnTile<T, kPageTokens, kCols + kSquare>;

/// One warp's part of a square of scores, as the halves of each lane's AccSquare.
struct ScorePart {
  Packed<float, 4> halves[2][kWarpSize];
};

/// At most 80 KiB. A launch may have room for only the first stages.
template <typename T, int kCols, int kBands>
struct Shared {
  static constexpr int kStages = kBands == 1 ? 4 : 3;

  ScorePart scores[2][kBands][kWarps];  // of even and odd steps, so that one barrier does
  PageSlice<T, kCols> stages[kStages][kWarps];
};

/// A rotary part of 32 leaves two warps without. Their square is zeros, in queries and keys alike.
template <typename T>
__device__ bool warp_has_rotary(const MlaPages<T>& cache) {
  return this_warp() * kSquare < cache.rotary_dim();
}

/// Starts to copy this warp's slice of a page. Slots from `tokens` on are not read and become
/// zeros, as a weight of zero would not hide a stale NaN. This lane's token is at `offset` in
/// `page`.
template <typename T, int kCols>
__device__ void fetch_slice(const MlaPages<T>& cache, int32_t page, int offset, int tokens,
                            PageSlice<T, kCols>& slice) {
  const int token = this_lane() % kPageTokens;
  const int run = this_lane() / kPageTokens;
  if (cache.float8) {  // a lane takes every other square
    const Float8Token<T> from = cache.codes(page, offset);
#pragma unroll 1
    for (int k = run * kSquare; k <= kCols; k += 2 * kSquare) {
      const bool exists = k < kCols || warp_has_rotary(cache);
      const int col = k < kCols ? this_warp() * kCols + k : kWarps * kCols + this_warp() * kSquare;
      ptx::copy_async(&slice.at(token, k / kRunValues), &from.code(exists ? col : 0),
                      exists && token < tokens);
    }
    return ptx::copy_word_async(&slice.at(token, 2 * run + 1), from.scales(), token < tokens);
  }
  const T* key = cache.key(page, offset) + cache.key_index(run * kRunValues);
  const T* latent = key + this_warp() * kCols * kPageTokens;
#pragma unroll
  for (int k = 0; k < kCols; k += kSquare) {
    ptx::copy_async(&slice.at(token, k / kRunValues + run), latent + k * kPageTokens,
                    token < tokens);
  }
  const bool has_rotary = warp_has_rotary(cache);
  const int rotary = has_rotary ? kWarps * kCols + this_warp() * kSquare : 0;
  ptx::copy_async(&slice.at(token, kCols / kRunValues + run), key + rotary * kPageTokens,
                  has_rotary && token < tokens);
}

/// Follows this lane's wait for a slice of an FP8 cache.
template <typename T, int kCols>
__device__ void dequantize_slice(PageSlice<T, kCols>& slice) {
  const int token = this_lane() % kPageTokens;
  const int first = this_lane() / kPageTokens * 2;
  const uint32_t latent = scale_pair_in(slice.at(token, first + 1), 0);
  const uint32_t rotary = scale_pair_in(slice.at(token, first + 1), 1);
#pragma unroll 1
  for (int run = first; run <= kCols / kRunValues; run += 4) {
    dequantize_in_place(run < kCols / kRunValues ? latent : rotary, slice.at(token, run),
                        slice.at(token, run + 1));
  }
}

/// This warp's columns of the band that begins at query `first`, straight from global memory.
template <typename T, int kSquares, typename Tile>
__device__ void load_band(const Arguments<T>& arguments, const Tile& tile, int first,
                          LeftSquare (&squares)[kSquares]) {
  constexpr int kCols = (kSquares - 1) * kSquare;
  const auto pair_at = [](const T* values) { return *reinterpret_cast<const uint32_t*>(values); };
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = first + row_of_pair(row);
    const T* latent = tile.head_in(arguments.absorbed, kWarps * kCols, query) + this_warp() * kCols;
    const T* head = tile.head_in(arguments.queries, arguments.query_dim, query);
    const int rotary = arguments.query_dim - arguments.cache.rotary_dim() + this_warp() * kSquare;
#pragma unroll
    for (int pair = row; pair < kPairs; pair += 2) {
#pragma unroll
      for (int k = 0; k < kCols; k += kSquare) {
        squares[k / kSquare].pairs[pair] = pair_at(latent + k + col_of_pair(pair));
      }
      squares[kSquares - 1].pairs[pair] =
          warp_has_rotary(arguments.cache) ? pair_at(head + rotary + col_of_pair(pair)) : 0;
    }
  }
}

/// Replaces each warp's part of the scores with the sum of all. The sum is of two pairs, so every
/// warp gets the same bits, and with them the same softmax.
template <int kBands>
__device__ void add_across_warps(AccSquare (&scores)[kBands][1],
                                 ScorePart (&parts)[kBands][kWarps]) {
  static_assert(kWarps == 4);
  const auto part = [&](int i, int flip) -> Packed<float, 4>& {
    return parts[i / 2][this_warp() ^ flip].halves[i % 2][this_lane()];
  };
#pragma unroll
  for (int i = 0; i < 2 * kBands; ++i) {
    const float* own = scores[i / 2][0].halves[i % 2];
    part(i, 0) = {{own[0], own[1], own[2], own[3]}};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kBands; ++i) {
    float* own = scores[i / 2][0].halves[i % 2];
    const Packed<float, 4> partner = part(i, 1);
    const Packed<float, 4> third = part(i, 2);
    const Packed<float, 4> fourth = part(i, 3);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      own[n] = (own[n] + partner.values[n]) + (third.values[n] + fourth.values[n]);
    }
  }
}

/// By the whole block: the tile's queries over some of their pages, and at least one.
template <typename T, int kCols, int kBands>
__device__ void attend_pages(const Arguments<T>& arguments, const QueryTile<kBands * kSquare>& tile,
                             int first_page, int end_page, int stages,
                             OnlineSoftmax<kCols> (&softmax)[kBands]) {
  constexpr int kSquares = kCols / kSquare + 1;
  auto& shared = *dynamic_shared<Shared<T, kCols, kBands>>();
  const int length = tile.length_of(kBands * kSquare - 1);
  const bool listed = kBands == 1 && arguments.batch.lists_tokens;  // such rows are never prefills
  const auto look_up = [&](int index) {
    return tile
        .pages[listed ? min(index * kPageTokens + this_lane() % kPageTokens, length - 1) : index];
  };
  int32_t next = look_up(first_page);  // a fetch ahead, so that no copy waits for it
  const auto slice_of = [&](int index) -> auto& {
    return shared.stages[stage_of(index, stages)][this_warp()];
  };
  const auto fetch = [&](int index) {
    if (index < end_page) {
      fetch_slice<T, kCols>(arguments.cache, listed ? next / kPageTokens : next,
                            listed ? next : this_lane(), length - index * kPageTokens,
                            slice_of(index));
      next = look_up(min(index + 1, end_page - 1));
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) fetch(first_page + stage);

  LeftSquare queries[kBands][kSquares];
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    load_band(arguments, tile, band * kSquare, queries[band]);
  }
  const int whole_pages = tile.length_of(0) / kPageTokens;  // that every query sees

  for (int index = first_page; index < end_page; ++index) {
    wait_for_copies(stages - 1);
    PageSlice<T, kCols>& slice = slice_of(index);
    if (arguments.cache.float8) dequantize_slice<T, kCols>(slice);
    __syncwarp();
    AccSquare scores[kBands][1] = {};
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const RightSquare keys = load_right(slice, 0, square * kSquare);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        multiply_add<T>(queries[band][square], keys, scores[band][0]);
      }
    }
    add_across_warps(scores, shared.scores[index % 2]);

    LeftSquare weights[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      scale_scores(scores[band][0], arguments.scale);
      if (index >= whole_pages) {
        const auto seen = [&](int row) {
          return tile.length_of(band * kSquare + row_of_pair(row)) - index * kPageTokens;
        };
        mask_scores(scores[band][0], seen(0), seen(1));
      }
      softmax[band].weigh(scores[band]);
      weights[band] = round_square<T>(scores[band][0]);
    }
#pragma unroll
    for (int n = 0; n < kCols; n += kSquare) {
      const RightSquare values = load_right_transposed(slice, 0, n);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        multiply_add<T>(weights[band], values, softmax[band].acc[n / kSquare]);
      }
    }
    __syncwarp();
    fetch(index + stages);
  }
}

/// Writes this warp's columns of the band that begins at query `first`.
template <typename T, int kCols, typename Tile>
__device__ void store_band(OnlineSoftmax<kCols>& softmax, const Tile& tile, int first,
                           const Rows<T>& out) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = first + row_of_pair(row);
    if (query >= tile.count) continue;
    T* to = tile.head_in(out, kWarps * kCols, query) + this_warp() * kCols;
#pragma unroll
    for (int n = 0; n < kCols; n += kSquare) {
      AccSquare& acc = softmax.acc[n / kSquare];
#pragma unroll
      for (int pair = row; pair < kPairs; pair += 2) {
        *reinterpret_cast<uint32_t*>(to + n + col_of_pair(pair)) =
            round_pair<T>(acc.at(pair, 0), acc.at(pair, 1));
      }
    }
  }
}

using PrefillTile = QueryTile<kPrefillBands * kSquare>;

/// For the sequences that have many rows, with a block for each tile. The last tiles, whose
/// contexts are the longest, start first.
template <typename T, int kCols>
__global__ void __launch_bounds__(kThreads)
    prefill_kernel(Turn turn, Arguments<T> arguments, int stages) {
  turn.take();
  __shared__ PrefillTile tile;  // as the registers are full
  if (threadIdx.x == 0) {
    tile = PrefillTile::of_prefill(arguments.batch, static_cast<int>(gridDim.x - 1 - blockIdx.x), 0,
                                   arguments.heads, arguments.most_rows);
  }
  __syncthreads();
  if (tile.count <= 0) return;
  OnlineSoftmax<kCols> softmax[kPrefillBands];
  attend_pages(arguments, tile, 0, (tile.length_of(tile.count - 1) - 1) / kPageTokens + 1, stages,
               softmax);
#pragma unroll
  for (int band = 0; band < kPrefillBands; ++band) {
    softmax[band].normalise();
    store_band(softmax[band], tile, band * kSquare, arguments.out);
  }
}

/// For the sequences that have few rows, with a block for each of `most_splits`. Each warp's
/// quarter of the columns is a part of the workspace, so decode::merge finishes it.
template <typename T, int kCols>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    split_kernel(Turn turn, Arguments<T> arguments, int stages, int target,
                 decode::Workspace<kCols> workspace) {
  turn.take();
  const decode::Split split = decode::find_split<kSplitPageStep>(
      arguments.batch, arguments.heads, target, static_cast<int>(blockIdx.x));
  if (split.sequence < 0) return;
  if (split.index == 0 && split.band == 0 && threadIdx.x == 0) {
    workspace.splits[split.sequence] = split.all;
  }
  const BatchSequence& sequence = arguments.batch.sequences[split.sequence];
  const auto tile = decode::Band::of_sequence(arguments.batch, sequence, split.band * kSquare, 0,
                                              arguments.heads);
  const int pages = decode::pages_to_decode(sequence);
  OnlineSoftmax<kCols> softmax[1];
  if (pages > 0) {
    attend_pages(arguments, tile, pages * split.index / split.all.count,
                 pages * (split.index + 1) / split.all.count, stages, softmax);
  }
  if (split.all.count > 1) {
    store_partial_rows(softmax[0], tile.count,
                       workspace.band(split.all, decode::bands_of(sequence, arguments.heads),
                                      split.index, split.band, this_warp()));
    return;
  }
  if (pages > 0) softmax[0].normalise();  // padding keeps its zeros
  store_band(softmax[0], tile, 0, arguments.out);
}

}  // namespace tandem::cuda::latent
