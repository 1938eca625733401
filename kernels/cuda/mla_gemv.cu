// MLA's GEMVs with its small kernels folded in. Their blocks are those of gemv.cu.

#include "kernels/cuda/mla_rotation.cuh"
#include "kernels/cuda/warp_gemv.cuh"

namespace tandem::cuda {
namespace {

/// Puts the rows in different banks of shared memory.
constexpr int kRowPadding = 4 * kRunValues;

/// By one warp.
template <typename T>
__device__ void normalise_row(const T* row, int cols, const float* weight, float epsilon, T* to) {
  float squares = 0;
#pragma unroll 4
  for (int run = this_lane(); run < cols / kRunValues; run += kWarpSize) {
    const Run<T> x = load_run(row, run);
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) squares += widen(x.values[i]) * widen(x.values[i]);
  }
  const float scale = 1 / sqrtf(warp_reduce(squares, Sum{}) / cols + epsilon);
#pragma unroll 2
  for (int run = this_lane(); run < cols / kRunValues; run += kWarpSize) {
    Run<T> x = load_run(row, run);
    const Run<float> gain = load_run(weight, run);
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) {
      store(widen(x.values[i]) * scale * gain.values[i], x.values[i]);
    }
    store_run(x, to, run);
  }
}

/// Every block normalises its rows for itself, into shared memory.
template <typename T, typename W>
__global__ void __launch_bounds__(kMaxGemvWarps* kWarpSize, 1)
    normed_kernel(Turn turn, Gemm<T, W> p, int rows, const float* norm_weight, float epsilon) {
  turn.take();
  const unsigned bands = (rows + kGemvRows - 1) / kGemvRows;
  const auto first_row = static_cast<int>(blockIdx.x % bands * kGemvRows);
  const int own_rows = min(rows - first_row, kGemvRows);
  const int cols = p.weights.cols;
  const auto normed = [&](int row) { return dynamic_shared<T>() + row * (cols + kRowPadding); };
  for (int row = this_warp(); row < own_rows; row += blockDim.x / kWarpSize) {
    normalise_row(p.input[first_row + row], cols, norm_weight, epsilon, normed(row));
  }
  __syncthreads();
  multiply_square<T, W>(p, 0, p.output_in(static_cast<int>(blockIdx.x / bands)),
                        normed(min(this_lane() / kLanesPerRow, own_rows - 1)), first_row, rows);
}

/// The grid is [the rows' keys, their queries, and then the GEMV's blocks; heads].
template <typename T, typename W>
__global__ void __launch_bounds__(kMaxGemvWarps* kWarpSize, 1)
    absorb_kernel(Turn turn, Gemm<T, W> p, int rows, int head_stride, LatentRotator<T> rotator) {
  turn.take();
  const auto head = static_cast<int>(blockIdx.y);
  const int block = static_cast<int>(blockIdx.x) - 2 * rows;
  if (block < 0) {
    if (this_warp() > 0) return;
    if (block >= -rows) return rotator.rotate_query(block + rows, head);
    if (head == 0) rotator.store_key(block + 2 * rows);
    return;
  }
  const int bands = (rows + kGemvRows - 1) / kGemvRows;
  const int first_row = block % bands * kGemvRows;
  const T* input = p.input[min(first_row + this_lane() / kLanesPerRow, rows - 1)];
  multiply_square(p, head, p.output_in(block / bands), input + head * head_stride, first_row, rows);
}

}  // namespace

cudaError_t normed_gemv(cudaStream_t stream, TensorView activation, const float* norm_weight,
                        float epsilon, const WeightStack& weight, TensorView out, int sm_count) {
  return with_ungrouped_type(activation.type, weight.type, [&](auto value, auto code) {
    using T = decltype(value);
    using W = decltype(code);
    const Gemm<T, W> gemm = make_product<T, W>(activation, weight, false, out);
    const int64_t blocks = gemm.squares() * ceil_div(out.rows, kGemvRows);
    const LaunchShape shape{
        dim3(blocks), dim3(gemv_warps_for(blocks, chunks_of(weight), sm_count) * kWarpSize),
        sizeof(T) * std::min<int64_t>(out.rows, kGemvRows) * (weight.cols + kRowPadding)};
    return launch(normed_kernel<T, W>, shape, stream, gemm, static_cast<int>(out.rows), norm_weight,
                  epsilon);
  });
}

cudaError_t rotate_and_absorb(cudaStream_t stream, const LatentStore& op,
                              const WeightStack& weights, TensorView absorbed, int sm_count) {
  return with_ungrouped_type(absorbed.type, weights.type, [&](auto value, auto code) {
    using T = decltype(value);
    using W = decltype(code);
    const Gemm<T, W> gemm = make_product<T, W>(op.queries, weights, false, absorbed);
    const int64_t blocks = gemm.squares() * ceil_div(absorbed.rows, kGemvRows);
    const int64_t warps = gemv_warps_for(blocks * op.heads, chunks_of(weights), sm_count);
    return launch(absorb_kernel<T, W>,
                  {dim3(2 * absorbed.rows + blocks, op.heads), dim3(warps * kWarpSize)}, stream,
                  gemm, static_cast<int>(absorbed.rows),
                  static_cast<int>(op.queries.cols / op.heads), LatentRotator<T>(op));
  });
}

}  // namespace tandem::cuda
