#pragma once

// Element types, and the step from a view's run-time type to a kernel's template argument.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/batch.hpp"
#include "core/tensor_view.hpp"
#include "kernels/cuda/launch.cuh"

namespace tandem::cuda {

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline float widen(__half value) { return __half2float(value); }

/// Rounds to nearest even.
__device__ inline void store(float value, float& to) { to = value; }
__device__ inline void store(float value, __nv_bfloat16& to) { to = __float2bfloat16_rn(value); }
__device__ inline void store(float value, __half& to) { to = __float2half_rn(value); }

__device__ inline float silu(float x) { return x / (1 + expf(-x)); }

/// Orders as `value` does, and is never 0 unless `value` is NaN. The two zeros are equal.
__device__ inline uint32_t order_key(float value) {
  const uint32_t bits = __float_as_uint(value == 0 ? 0.0F : value);
  return (bits >> 31) != 0 ? ~bits : bits | 0x8000'0000U;
}

/// Neighbouring values that move in one instruction. The address must be a multiple of the size.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Packed {
  T values[kCount];
};

/// A typed TensorView. Row offsets are 64-bit, as a view may hold over 2^31 values.
template <typename T>
struct Rows {
  explicit Rows(const TensorView& view) : data(static_cast<T*>(view.data)), stride(view.stride) {}

  __device__ T* operator[](int64_t row) const { return data + row * stride; }

  T* data;
  int64_t stride;
};

/// Calls `run` with a value of the 16-bit `type`.
template <typename Run>
cudaError_t with_activation_type(DType type, Run run) {
  if (type == DType::kFloat32) return cudaErrorInvalidValue;
  return type == DType::kBFloat16 ? run(__nv_bfloat16{}) : run(__half{});
}

/// Calls `run` with values of the activation's type and of the sum's, which is that or fp32.
template <typename Run>
cudaError_t with_output_type(DType activation, DType sum, Run run) {
  if (sum != activation && sum != DType::kFloat32) return cudaErrorInvalidValue;
  return with_activation_type(activation, [&](auto value) {
    return sum == activation ? run(value, value) : run(value, float{});
  });
}

__device__ inline const BatchSequence& sequence_of(const Batch& batch, int row) {
  return batch.sequences[batch.sequence_of_row[row]];
}

}  // namespace tandem::cuda
