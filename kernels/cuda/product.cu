// Products of a few rows, which are bound by reading each weight once.
//
// A block takes 16 weight rows as the A operand of a tensor-core product, and up to 8 activation
// rows as its B operand. A dot product is the same in any order of its terms, so a lane loads
// 16 bytes straight from each of its rows and treats them as two fragments: nothing is staged in
// shared memory. The block's warps deal the columns out in chunks, and add up in a fixed order.

#include <algorithm>

#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/runs.cuh"

namespace tandem::cuda {
namespace {

constexpr int kHalfTile = 8;  // weight rows
constexpr int kLanesPerRow = kWarpSize / kHalfTile;
/// The runs that a lane requests from each of its rows before it uses any: 4 KiB of weights a warp.
constexpr int kInFlight = 4;
constexpr int kChunkRuns = kInFlight * kLanesPerRow;
constexpr int kMinWarps = 4;
constexpr int kMaxWarps = 12;
/// An H100 needs about 20 KiB in flight on each SM to keep its memory busy. This is over twice
/// that.
constexpr int kWarpsPerSm = 12;

/// Bypasses L1, which then keeps the activations for the SM's other blocks. A warp takes only half
/// of a cache line in one load, so L2 is told to fetch the whole line.
__device__ inline uint4 load_once(const uint4* address) {
#ifdef __CUDACC__
  uint4 run;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(run.x), "=r"(run.y), "=r"(run.z), "=r"(run.w)
               : "l"(address));
  return run;
#else
  return *address;
#endif
}

/// One run from each of a lane's rows.
struct Operands {
  uint4 upper;  // of the weight row in the tile's first half
  uint4 lower;
  uint4 input;
};

struct LaneRows {
  const uint4* upper;
  const uint4* lower;
  const uint4* input;

  __device__ LaneRows from(int run) const { return {upper + run, lower + run, input + run}; }
  __device__ Operands load(int run) const {
    return {load_once(upper + run), load_once(lower + run), __ldg(input + run)};
  }
};

template <typename T>
__device__ void accumulate(const Operands& x, float (&sums)[4]) {
  const uint32_t first[4] = {x.upper.x, x.lower.x, x.upper.y, x.lower.y};
  const uint32_t second[4] = {x.upper.z, x.lower.z, x.upper.w, x.lower.w};
  ptx::mma<T>(sums, first, x.input.x, x.input.y);
  ptx::mma<T>(sums, second, x.input.z, x.input.w);
}

/// Adds one warp's chunks of rows that are `runs` long.
template <typename T>
__device__ void accumulate_chunks(const LaneRows& rows, int runs, float (&sums)[4]) {
  const auto offset = static_cast<int>(threadIdx.x % kLanesPerRow);
  const auto step = static_cast<int>(blockDim.x / kWarpSize * kChunkRuns);
  auto first = static_cast<int>(threadIdx.x / kWarpSize * kChunkRuns);
#pragma unroll 1
  for (; first + kChunkRuns <= runs; first += step) {
    const LaneRows chunk = rows.from(first + offset);
    Operands loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = chunk.load(i * kLanesPerRow);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) accumulate<T>(loaded[i], sums);
  }
  // At most one warp is left with part of a chunk.
#pragma unroll 1
  for (; first < runs; first += kLanesPerRow) {
    accumulate<T>(first + offset < runs ? rows.load(first + offset) : Operands{}, sums);
  }
}

template <typename T, typename S>
struct Product {
  Rows<const T> activation;
  Rows<const T> weight;
  const float* bias;
  Rows<S> out;
  int rows;
  int runs;     // in a row of either operand
  int outputs;  // columns of `out`
  bool gated;
};

/// In a gated product the tile's halves are gate rows and their up rows, which so meet in one lane.
template <typename T, typename S>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1) product_kernel(Product<T, S> p) {
  __shared__ float4 of_warp[kMaxWarps][kWarpSize];
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  const int group = lane / kLanesPerRow;
  const int col = static_cast<int>(blockIdx.x) * (p.gated ? kHalfTile : 2 * kHalfTile) + group;
  // Lanes past an edge repeat the last row, and their results are dropped.
  const int upper = min(col, p.outputs - 1);
  const int lower = p.gated ? upper + p.outputs : min(col + kHalfTile, p.outputs - 1);
  const float upper_bias = p.bias != nullptr ? p.bias[upper] : 0.0F;
  const float lower_bias = p.bias != nullptr ? p.bias[lower] : 0.0F;

  float sums[4] = {};
  accumulate_chunks<T>({reinterpret_cast<const uint4*>(p.weight[upper]),
                        reinterpret_cast<const uint4*>(p.weight[lower]),
                        reinterpret_cast<const uint4*>(p.activation[min(group, p.rows - 1)])},
                       p.runs, sums);
  of_warp[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (warp > 0 || col >= p.outputs) return;

  for (unsigned other = 1; other < blockDim.x / kWarpSize; ++other) {
    const float4 theirs = of_warp[other][lane];
    sums[0] += theirs.x;
    sums[1] += theirs.y;
    sums[2] += theirs.z;
    sums[3] += theirs.w;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = 2 * (lane % kLanesPerRow) + i;
    if (row >= p.rows) return;
    const float first = sums[i] + upper_bias;
    const float second = sums[i + 2] + lower_bias;
    store(p.gated ? silu(first) * second : first, p.out[row][col]);
    if (!p.gated && col + kHalfTile < p.outputs) store(second, p.out[row][col + kHalfTile]);
  }
}

/// The fewer the tiles, the more warps share each, so that a short matrix also fills the card.
int64_t warps_for(int64_t tiles, int64_t runs, int sm_count) {
  const int64_t chunks = ceil_div(runs, kChunkRuns);
  const int64_t wanted =
      std::clamp<int64_t>(ceil_div(sm_count * kWarpsPerSm, tiles), kMinWarps, kMaxWarps);
  return ceil_div(chunks, ceil_div(chunks, wanted));  // no more than shorten the longest share
}

cudaError_t multiply(cudaStream_t stream, TensorView activation, TensorView weight,
                     const float* bias, bool gated, TensorView out, int sm_count) {
  const int64_t tiles = ceil_div(weight.rows, 2 * kHalfTile);
  const auto runs = static_cast<int>(weight.cols / kRunValues);
  const LaunchShape shape{dim3(tiles), dim3(warps_for(tiles, runs, sm_count) * kWarpSize)};
  return with_sum_type(activation.type, out.type, [&](auto value, auto sum_value) {
    using T = decltype(value);
    using S = decltype(sum_value);
    return launch(
        product_kernel<T, S>, shape, stream,
        Product<T, S>{Rows<const T>(activation), Rows<const T>(weight), bias, Rows<S>(out),
                      static_cast<int>(out.rows), runs, static_cast<int>(out.cols), gated});
  });
}

}  // namespace

bool fast_product_serves(TensorView activation, TensorView weight) {
  return !activation.empty() && !weight.empty() && activation.rows <= kMaxFastProductRows &&
         is_in_runs(activation) && is_in_runs(weight);
}

cudaError_t fast_linear(cudaStream_t stream, TensorView activation, TensorView weight,
                        const float* bias, TensorView sum, int sm_count) {
  return multiply(stream, activation, weight, bias, false, sum, sm_count);
}

cudaError_t fast_gated_linear(cudaStream_t stream, TensorView activation, TensorView weight,
                              const float* bias, TensorView out, int sm_count) {
  return multiply(stream, activation, weight, bias, true, out, sm_count);
}

}  // namespace tandem::cuda
