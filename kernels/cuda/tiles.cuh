#pragma once

// Tensor-core GEMMs of 16-bit tiles in shared memory. Nothing here is specific to attention.
//
// A warp works on squares of 16 x 16, spread over its lanes. Lane 4g + t holds four pairs of
// neighbours in a row: pair p starts at (g + 8 (p % 2), 2t + 8 (p / 2)). Accumulators and left
// operands share that layout, so one GEMM feeds the next without leaving the registers.

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/runs.cuh"

namespace tandem::cuda {

inline constexpr int kSquare = 16;
inline constexpr int kPairs = 4;
inline constexpr unsigned kWholeWarp = 0xffff'ffffU;

/// 16 bytes, which is the unit of both asynchronous copies and matrix loads.
template <typename T>
using ValueRun = Packed<T, kRunValues>;

/// Blocks are one-dimensional.
__device__ inline int this_lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int this_warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

/// Where this lane's `pair` starts in a square.
__device__ inline int row_of_pair(int pair) { return this_lane() / 4 + 8 * (pair % 2); }
__device__ inline int col_of_pair(int pair) { return this_lane() % 4 * 2 + 8 * (pair / 2); }

/// Rows in order, each with its runs permuted, so that a column of 8 runs touches every bank once.
template <typename T, int kRows, int kCols>
struct SwizzledTile {
  static_assert(kCols % (8 * kRunValues) == 0);

  __device__ ValueRun<T>& at(unsigned row, unsigned run) {
    return runs[row][run / 8][(run ^ row) % 8];
  }

  ValueRun<T> runs[kRows][kCols / kRunValues / 8][8];
};

/// Columns of runs. All of a lane's loads are at constant offsets from one address, which saves
/// registers, but neighbouring lanes must copy neighbouring rows.
template <typename T, int kRows, int kCols>
struct ColumnTile {
  __device__ ValueRun<T>& at(int row, int run) { return runs[run][row]; }

  ValueRun<T> runs[kCols / kRunValues][kRows];
};

/// A square of the left factor, [m, k].
struct LeftSquare {
  uint32_t pairs[kPairs];
};

/// A square of the right factor: two registers for each 8 columns of the result.
struct RightSquare {
  uint32_t registers[4];
};

/// A square of the result, in fp32.
struct AccSquare {
  __device__ float& at(int pair, int i) { return halves[pair / 2][pair % 2 * 2 + i]; }

  float halves[2][4];
};

/// From a tile that is [m, k]. `m`, `n` and `k` count values, here and below.
template <typename Tile>
__device__ LeftSquare load_left(Tile& tile, int m, int k) {
  const int lane = this_lane();
  LeftSquare square;
  ptx::load_matrices(square.pairs, &tile.at(m + lane % 16, k / kRunValues + lane / 16));
  return square;
}

/// From a tile that is [n, k], as keys and weights are.
template <typename Tile>
__device__ RightSquare load_right(Tile& tile, int n, int k) {
  const int lane = this_lane();
  RightSquare square;
  ptx::load_matrices(square.registers,
                     &tile.at(n + lane / 16 * 8 + lane % 8, k / kRunValues + lane / 8 % 2));
  return square;
}

/// From a tile that is [k, n], as values are.
template <typename Tile>
__device__ RightSquare load_right_transposed(Tile& tile, int k, int n) {
  const int lane = this_lane();
  RightSquare square;
  ptx::load_matrices_transposed(square.registers,
                                &tile.at(k + lane % 16, n / kRunValues + lane / 16));
  return square;
}

template <typename T>
__device__ void multiply_add(const LeftSquare& left, const RightSquare& right, AccSquare& acc) {
  ptx::mma<T>(acc.halves[0], left.pairs, right.registers[0], right.registers[1]);
  ptx::mma<T>(acc.halves[1], left.pairs, right.registers[2], right.registers[3]);
}

/// Two values rounded to T, the first in the low half.
template <typename T>
__device__ uint32_t round_pair(float first, float second) {
  const auto bits_of = [](auto pair) {
    uint32_t bits = 0;
    memcpy(&bits, static_cast<const void*>(&pair), sizeof bits);
    return bits;
  };
  if constexpr (std::is_same_v<T, __half>) {
    return bits_of(__floats2half2_rn(first, second));
  } else {
    return bits_of(__floats2bfloat162_rn(first, second));
  }
}

/// Rounds a result, to be the left factor of another or to be stored.
template <typename T>
__device__ LeftSquare round_square(AccSquare acc) {
  LeftSquare square;
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    square.pairs[pair] = round_pair<T>(acc.at(pair, 0), acc.at(pair, 1));
  }
  return square;
}

/// The reverse of `load_left`.
template <typename Tile>
__device__ void store_square(const LeftSquare& square, Tile& tile, int m, int k) {
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    auto& run = tile.at(m + row_of_pair(pair), k / kRunValues + pair / 2);
    reinterpret_cast<uint32_t*>(&run)[this_lane() % 4] = square.pairs[pair];
  }
}

/// The sum over this lane and those before it.
__device__ inline int warp_prefix_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (this_lane() >= distance) value += earlier;
  }
  return value;
}

/// Combines a value of each of the four lanes that share a row.
template <typename Combine>
__device__ float row_reduce(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return combine(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

}  // namespace tandem::cuda
