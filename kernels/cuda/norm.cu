#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/runs.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kMaxRuns = 1024;

/// A block per row. A thread reads back only the residual values that it wrote itself.
template <typename T, typename S>
__global__ void __launch_bounds__(kMaxThreads)
    add_and_norm_kernel(Turn turn, Rows<const S> partial, Rows<const S> second, const float* bias,
                        Rows<float> residual, const float* weight, float epsilon,
                        Rows<T> activation, unsigned cols) {
  turn.take();
  const unsigned row = blockIdx.x;
  float squares = 0;
  for (unsigned col = threadIdx.x; col < cols; col += blockDim.x) {
    const float other = second.data != nullptr ? widen(second[row][col]) : 0.0F;
    const float added = widen(partial[row][col]) + other + (bias != nullptr ? bias[col] : 0.0F);
    const float value = residual[row][col] + added;
    residual[row][col] = value;
    squares += value * value;
  }
  const float scale = 1 / sqrtf(block_reduce(squares, Sum{}) / cols + epsilon);
  for (unsigned col = threadIdx.x; col < cols; col += blockDim.x) {
    store(residual[row][col] * scale * weight[col], activation[row][col]);
  }
}

/// A block per row. A thread overwrites only the values that it read itself.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    rms_norm_kernel(Turn turn, Rows<T> activation, const float* weight, float epsilon,
                    unsigned cols) {
  turn.take();
  T* row = activation[blockIdx.x];
  float squares = 0;
#pragma unroll 4
  for (unsigned col = threadIdx.x; col < cols; col += blockDim.x) {
    squares += widen(row[col]) * widen(row[col]);
  }
  const float scale = 1 / sqrtf(block_reduce(squares, Sum{}) / cols + epsilon);
#pragma unroll 4
  for (unsigned col = threadIdx.x; col < cols; col += blockDim.x) {
    store(widen(row[col]) * scale * weight[col], row[col]);
  }
}

/// A block per row and a thread per run, which stays in registers. All loads start together.
template <typename T, typename S>
__global__ void __launch_bounds__(kMaxRuns)
    fast_norm_kernel(Turn turn, Rows<const S> partial, Rows<const S> second, const float* bias,
                     Rows<float> residual, const float* weight, float epsilon, Rows<T> activation,
                     unsigned cols) {
  turn.take();
  const unsigned row = blockIdx.x;
  const unsigned run = threadIdx.x;
  const bool has_run = run * kRunValues < cols;
  Run<float> total{};
  Run<float> gain{};
  float squares = 0;
  if (has_run) {
    const Run<S> added = load_run(partial[row], run);
    const Run<S> other = second.data != nullptr ? load_run(second[row], run) : Run<S>{};
    const Run<float> offset = bias != nullptr ? load_run(bias, run) : Run<float>{};
    total = load_run(residual[row], run);
    gain = load_run(weight, run);
#pragma unroll
    for (int i = 0; i < kRunValues; ++i) {
      total.values[i] += widen(added.values[i]) + widen(other.values[i]) + offset.values[i];
      squares += total.values[i] * total.values[i];
    }
    store_run(total, residual[row], run);
  }
  const float scale = 1 / sqrtf(block_reduce(squares, Sum{}) / cols + epsilon);
  if (!has_run) return;
  Run<T> normed;
#pragma unroll
  for (int i = 0; i < kRunValues; ++i) {
    store(total.values[i] * scale * gain.values[i], normed.values[i]);
  }
  store_run(normed, activation[row], run);
}

}  // namespace

cudaError_t rms_norm(cudaStream_t stream, TensorView activation, const float* weight,
                     float epsilon) {
  if (activation.empty()) return cudaSuccess;
  const LaunchShape shape{dim3(activation.rows),
                          dim3(block_size_for(activation.cols, 4, kMaxThreads))};
  return with_activation_type(activation.type, [&](auto value) {
    using T = decltype(value);
    return launch(rms_norm_kernel<T>, shape, stream, Rows<T>(activation), weight, epsilon,
                  static_cast<unsigned>(activation.cols));
  });
}

cudaError_t add_and_norm(cudaStream_t stream, Addends partial, const float* bias,
                         TensorView residual, const float* weight, float epsilon,
                         TensorView activation) {
  if (residual.empty()) return cudaSuccess;
  const LaunchShape shape{dim3(residual.rows), dim3(block_size_for(residual.cols, 4, kMaxThreads))};
  return with_output_type(activation.type, partial.first.type, [&](auto value, auto sum_value) {
    using T = decltype(value);
    using S = decltype(sum_value);
    return launch(add_and_norm_kernel<T, S>, shape, stream, Rows<const S>(partial.first),
                  Rows<const S>(partial.second), bias, Rows<float>(residual), weight, epsilon,
                  Rows<T>(activation), static_cast<unsigned>(residual.cols));
  });
}

bool fast_norm_serves(Addends partial, const float* bias, TensorView residual, const float* weight,
                      TensorView activation) {
  return !residual.empty() && residual.cols <= kMaxRuns * kRunValues && is_in_runs(partial.first) &&
         is_in_runs(partial.second) && is_in_runs(residual) && is_in_runs(activation) &&
         starts_a_run(bias) && starts_a_run(weight);
}

cudaError_t fast_add_and_norm(cudaStream_t stream, Addends partial, const float* bias,
                              TensorView residual, const float* weight, float epsilon,
                              TensorView activation) {
  const LaunchShape shape{dim3(residual.rows),
                          dim3(block_size_for(residual.cols, kRunValues, kMaxRuns))};
  return with_output_type(activation.type, partial.first.type, [&](auto value, auto sum_value) {
    using T = decltype(value);
    using S = decltype(sum_value);
    return launch(fast_norm_kernel<T, S>, shape, stream, Rows<const S>(partial.first),
                  Rows<const S>(partial.second), bias, Rows<float>(residual), weight, epsilon,
                  Rows<T>(activation), static_cast<unsigned>(residual.cols));
  });
}

}  // namespace tandem::cuda
