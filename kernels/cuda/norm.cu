#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/values.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMaxThreads = 512;

/// A block per row. A thread reads back only the residual values that it wrote itself.
template <typename T, typename S>
__global__ void __launch_bounds__(kMaxThreads)
    add_and_norm_kernel(Rows<const S> sum, const float* bias, Rows<float> residual,
                        const float* weight, float epsilon, Rows<T> activation, unsigned cols) {
  const unsigned row = blockIdx.x;
  float squares = 0;
  for (unsigned col = threadIdx.x; col < cols; col += blockDim.x) {
    const float added = widen(sum[row][col]) + (bias != nullptr ? bias[col] : 0.0F);
    const float value = residual[row][col] + added;
    residual[row][col] = value;
    squares += value * value;
  }
  const float scale = 1 / sqrtf(block_reduce(squares, Sum{}) / cols + epsilon);
  for (unsigned col = threadIdx.x; col < cols; col += blockDim.x) {
    store(residual[row][col] * scale * weight[col], activation[row][col]);
  }
}

}  // namespace

cudaError_t add_and_norm(cudaStream_t stream, TensorView sum, const float* bias,
                         TensorView residual, const float* weight, float epsilon,
                         TensorView activation) {
  if (residual.empty()) return cudaSuccess;
  const LaunchShape shape{dim3(residual.rows), dim3(block_size_for(residual.cols, 4, kMaxThreads))};
  return with_sum_type(activation.type, sum.type, [&](auto value, auto sum_value) {
    using T = decltype(value);
    using S = decltype(sum_value);
    return launch(add_and_norm_kernel<T, S>, shape, stream, Rows<const S>(sum), bias,
                  Rows<float>(residual), weight, epsilon, Rows<T>(activation),
                  static_cast<unsigned>(residual.cols));
  });
}

}  // namespace tandem::cuda
