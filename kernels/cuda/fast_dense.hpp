#pragma once

// Faster forms of dense ops, for views whose rows start on 16 bytes. Each takes only what its
// `serves` accepts; cuBLAS and the kernels of kernels.hpp take the rest.

#include <cuda_runtime_api.h>

#include "core/tensor_view.hpp"
#include "kernels/cuda/weight_stack.hpp"

namespace tandem::cuda {

/// Up to here a GEMV is bound by reading its weights, and costs the same for any row count.
inline constexpr int kGemvRows = 8;

bool gemv_serves(TensorView activation, const WeightStack& weights);

/// Backend::linear, gated_linear or per_head_linear, in one launch and with one rounding. It passes
/// over the weights once for each kGemvRows rows.
cudaError_t gemv(cudaStream_t stream, TensorView activation, const WeightStack& weights,
                 const float* bias, bool gated, TensorView out, int sm_count);

bool fast_norm_serves(Addends partial, const float* bias, TensorView residual, const float* weight,
                      TensorView activation);

/// Backend::add_and_norm, with one trip to memory.
cudaError_t fast_add_and_norm(cudaStream_t stream, Addends partial, const float* bias,
                              TensorView residual, const float* weight, float epsilon,
                              TensorView activation);

}  // namespace tandem::cuda
