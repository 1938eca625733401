// Quantised weights times their scales, as 16-bit values for cuBLAS.

#include "kernels/cuda/grouped_codes.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/runs.cuh"

namespace tandem::cuda {
namespace {

/// A block for each row. A thread takes kCount neighbours at a time, which have one scale.
template <typename T, int kCount>
__global__ void dequantize_kernel(Turn turn, WeightStack weight, int first_row, Rows<T> to) {
  turn.take();
  const int row = first_row + static_cast<int>(blockIdx.x);
  const auto* codes =
      static_cast<const Packed<Float8, kCount>*>(weight.data) + weight.offset_of(0, row) / kCount;
  const float* scales = weight.scales + weight.first_scale(0, row);
#pragma unroll 4
  for (auto i = static_cast<int>(threadIdx.x); i < weight.cols / kCount; i += blockDim.x) {
    const Packed<Float8, kCount> packed = codes[i];
    const float scale = scales[i * kCount >> weight.col_shift];
    Run<T, kCount> run;
#pragma unroll
    for (int j = 0; j < kCount; ++j) store(widen(packed.values[j]) * scale, run.values[j]);
    store_run(run, to[blockIdx.x], i);
  }
}

template <typename T, typename W>
__global__ void dequantize_groups_kernel(Turn turn, WeightStack weight, int first_row, Rows<T> to) {
  turn.take();
  using Words = Packed<uint32_t, Dequantizer<W>::kRunWords>;
  const int row = first_row + static_cast<int>(blockIdx.x);
  const auto* codes =
      static_cast<const Words*>(weight.data) + weight.offset_of(0, row) / kRunValues;
#pragma unroll 4
  for (auto i = static_cast<int>(threadIdx.x); i < weight.cols / kRunValues; i += blockDim.x) {
    const Words words = codes[i];
    const Dequantizer<W> group(weight, load_group<W>(weight, row, i * kRunValues));
    reinterpret_cast<uint4*>(to[blockIdx.x])[i] = group.template run<T>(words.values);
  }
}

}  // namespace

cudaError_t dequantize_rows(cudaStream_t stream, const WeightStack& weight, int64_t first_row,
                            TensorView to) {
  if (to.empty()) return cudaSuccess;
  const bool in_runs = is_in_runs(to) && 1 << weight.col_shift >= kRunValues;
  const LaunchShape shape{dim3(to.rows), dim3(block_size_for(to.cols, 4 * kRunValues, 256))};
  if (weight.grouped()) {
    return with_grouped_type(to.type, weight.type, [&](auto value, auto codes) {
      using T = decltype(value);
      return launch(dequantize_groups_kernel<T, decltype(codes)>, shape, stream, weight,
                    static_cast<int>(first_row), Rows<T>(to));
    });
  }
  return with_activation_type(to.type, [&](auto value) {
    using T = decltype(value);
    return launch(in_runs ? dequantize_kernel<T, kRunValues> : dequantize_kernel<T, 1>, shape,
                  stream, weight, static_cast<int>(first_row), Rows<T>(to));
  });
}

}  // namespace tandem::cuda
