#pragma once

// Faster forms of dense ops, for views whose rows start on 16 bytes. Each takes only what its
// `serves` accepts; cuBLAS and the kernels of kernels.hpp take the rest.

#include <cuda_runtime_api.h>

#include "base/tensor_view.hpp"

namespace tandem::cuda {

/// Up to here a product is bound by reading its weights, and costs the same for any row count.
inline constexpr int kMaxFastProductRows = 8;

bool fast_product_serves(TensorView activation, TensorView weight);

/// Backend::linear, in one launch.
cudaError_t fast_linear(cudaStream_t stream, TensorView activation, TensorView weight,
                        const float* bias, TensorView sum, int sm_count);

/// Backend::gated_linear, in one launch and with one rounding.
cudaError_t fast_gated_linear(cudaStream_t stream, TensorView activation, TensorView weight,
                              const float* bias, TensorView out, int sm_count);

bool fast_norm_serves(TensorView sum, const float* bias, TensorView residual, const float* weight,
                      TensorView activation);

/// Backend::add_and_norm, with one trip to memory.
cudaError_t fast_add_and_norm(cudaStream_t stream, TensorView sum, const float* bias,
                              TensorView residual, const float* weight, float epsilon,
                              TensorView activation);

}  // namespace tandem::cuda
