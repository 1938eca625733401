// GEMVs of a few rows with one weight, or with one for each head. A block takes a square's 16
// weight rows and up to 8 activation rows, and its warps share the columns.

#include <algorithm>

#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/warp_gemv.cuh"
#include "util/strings.hpp"

namespace tandem::cuda {
namespace {

/// What the first blocks fetch into L2 while earlier kernels run, and memory would otherwise idle.
struct HeadStart {
  int blocks = 0;
  int row_bytes = 0;
};

/// The grid is [bands of 8 rows × squares, heads]. The bands of a square are neighbours, so all
/// but one find its weights in L2.
template <typename T, typename W>
__global__ void __launch_bounds__(kMaxGemvWarps* kWarpSize, 1)
    gemv_kernel(Turn turn, Gemm<T, W> p, const float* bias, int rows, int head_stride,
                HeadStart ahead) {
  const unsigned bands = (rows + kGemvRows - 1) / kGemvRows;
  const auto first_row = static_cast<int>(blockIdx.x % bands * kGemvRows);
  const auto head = static_cast<int>(blockIdx.y);
  const int output = p.output_in(static_cast<int>(blockIdx.x / bands));
  const RowPair pair = p.rows_of(output);
  const unsigned place = threadIdx.x % kLanesPerRow;
  if (blockIdx.y * gridDim.x + blockIdx.x < static_cast<unsigned>(ahead.blocks) &&
      this_warp() == 0 && place < 2) {
    ptx::prefetch(p.weight_row(head, place == 0 ? pair.upper : pair.lower), ahead.row_bytes);
  }
  // Not `take`, under which later GEMVs would start now, and push these weights out of L2.
  turn.wait();
  turn.let_next_start();
  const float upper_bias = bias != nullptr ? bias[pair.upper] : 0.0F;
  const float lower_bias = bias != nullptr ? bias[pair.lower] : 0.0F;

  const T* input = p.input[min(first_row + this_lane() / kLanesPerRow, rows - 1)];
  multiply_square(p, head, output, input + head * head_stride, first_row, rows, upper_bias,
                  lower_bias);
}

HeadStart head_start_for(int64_t blocks, int64_t row_bytes, int sm_count) {
  constexpr int64_t kBytes = 16 * kMiB;
  constexpr int kFirstBlocksPerSm = 3;
  constexpr int64_t kStep = kChunkRuns * kRunAlignment;
  const int64_t first = std::min<int64_t>(blocks, sm_count * kFirstBlocksPerSm);
  const int64_t share = round_up(ceil_div(kBytes, first * kSquare), kStep);
  return {static_cast<int>(first), static_cast<int>(std::min(row_bytes, share))};
}

}  // namespace

bool gemv_serves(TensorView activation, const WeightStack& weights) {
  return !activation.empty() && weights.count > 0 && weights.rows > 0 && is_in_runs(activation) &&
         activation.cols / weights.count % kRunValues == 0 && suits_tensor_cores(weights);
}

cudaError_t gemv(cudaStream_t stream, TensorView activation, const WeightStack& weights,
                 const float* bias, bool gated, TensorView out, int sm_count) {
  return with_weight_type(activation.type, weights.type, [&](auto value, auto weight) {
    using T = decltype(value);
    using W = decltype(weight);
    const Gemm<T, W> gemm = make_product<T, W>(activation, weights, gated, out);
    const int64_t blocks = gemm.squares() * ceil_div(out.rows, kGemvRows);
    const int64_t warps = gemv_warps_for(blocks * weights.count, chunks_of(weights), sm_count);
    const auto kernel = gemv_kernel<T, W>;
    const HeadStart ahead =
        starts_early(reinterpret_cast<const void*>(kernel))
            ? head_start_for(blocks * weights.count, weights.row_bytes(), sm_count)
            : HeadStart{};
    return launch(kernel, {dim3(blocks, weights.count), dim3(warps * kWarpSize)}, stream, gemm,
                  bias, static_cast<int>(out.rows),
                  static_cast<int>(activation.cols / weights.count), ahead);
  });
}

}  // namespace tandem::cuda
