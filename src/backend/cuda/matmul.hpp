#pragma once

#include <span>

#include "backend/cuda/cublas.hpp"
#include "backend/cuda/self_check.hpp"
#include "kernels/cuda/mla.hpp"
#include "kernels/cuda/weight_stack.hpp"

namespace tandem::cuda {

/// The ops of Backend that multiply by weights: which kernel takes which GEMM.
class Matmul {
 public:
  /// It follows later changes to `fast`.
  Matmul(Queue& queue, const Gpu& gpu, const FastKernels& fast);

  /// Precedes any op. Other ops may use `workspace` in between.
  void prepare(std::span<std::byte> workspace);

  void linear(TensorView activation, const Matrix& weight, const float* bias, TensorView partial);
  void gated_linear(TensorView activation, const Matrix& weight, const float* bias,
                    TensorView scratch, TensorView out);
  void per_head_linear(TensorView input, const Matrix& weights, TensorView out);
  void add_experts(TensorView activation, const ExpertChoice* choices, int32_t chosen,
                   const Experts& experts, TensorView partial);
  /// out = activation · weightᵀ, by cuBLAS.
  void multiply(TensorView activation, TensorView weight, TensorView out) {
    cublas_.multiply(activation, weight, false, out);
  }

  // Several ops at once, for few rows. Each returns false, and does nothing, unless it serves.
  bool try_mix_experts(const Batch& batch, TensorView activation, const Routing& routing,
                       const Experts& experts, const SharedExpert* shared, TensorView partial);
  bool try_normed_linear(TensorView activation, const float* norm_weight, float epsilon,
                         const Matrix& weight, TensorView out);
  bool try_rotate_and_absorb(const LatentStore& op, const Matrix& weights, TensorView absorbed);

 private:
  bool streams(TensorView activation, const WeightStack& weights, int64_t most_rows) const;
  bool tiles(TensorView activation, const WeightStack& weights) const;
  void multiply_dequantized(TensorView activation, const WeightStack& weight, bool accumulate,
                            TensorView partial);

  Queue& queue_;
  Multiprocessors sms_;
  const FastKernels& fast_;
  Cublas cublas_;
  std::span<std::byte> workspace_;
};

}  // namespace tandem::cuda
