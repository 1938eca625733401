#pragma once

// Exact dequantising of e4m3, with no FP8 hardware. A code's exponent and mantissa move to the same
// place in the wider type, and a multiplication makes up for the bias, also of subnormal codes.
// The two NaN codes become ±480.

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/values.cuh"

namespace tandem::cuda {

struct Float8 {
  uint8_t bits;
};

template <typename W>
inline constexpr bool kIsFloat8 = std::is_same_v<W, Float8>;

__device__ inline float widen(Float8 value) {
  return __uint_as_float((value.bits & 0x80U) << 24 | (value.bits & 0x7fU) << 20) * 0x1p120F;
}

/// Rounds to nearest even. What is too large, or NaN, becomes the largest code.
__device__ inline void store(float value, Float8& to) {
  const float magnitude = fminf(fabsf(value), kLargestFloat8);
  const uint32_t bits = __float_as_uint(magnitude);
  // Floats near 2^14 are 2^-9 apart, as the subnormal codes are.
  const uint32_t code = magnitude < 0x1p-6F
                            ? __float_as_uint(magnitude + 0x1p14F) & 0xf
                            : (bits - (120U << 23) + 0x7'ffff + (bits >> 20 & 1)) >> 20;
  to.bits = static_cast<uint8_t>((__float_as_uint(value) >> 24 & 0x80) | code);
}

/// The first or second `pair` of four codes as two values of T, in four instructions.
template <typename T>
__device__ uint32_t dequantize_pair(uint32_t codes, int pair) {
  constexpr bool kHalf = std::is_same_v<T, __half>;
  const uint32_t sign_extended = ptx::permute_bytes(codes, pair == 0 ? 0x9180 : 0xb3a2);
  const uint32_t small =
      kHalf ? sign_extended << 7 & 0xbf80'bf80 : sign_extended << 4 & 0x87f0'87f0;
  return ptx::multiply_pairs<T>(small, kHalf ? 0x5c00'5c00 : 0x7b80'7b80);  // 2^8, 2^120
}

/// The left operand of a GEMM from four codes of each of a lane's two rows. The right operand
/// must hold the same four neighbouring columns, in place of the usual two pairs.
template <typename T>
__device__ void dequantize_operand(uint32_t upper, uint32_t lower, uint32_t (&operand)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) operand[i] = dequantize_pair<T>(i % 2 == 0 ? upper : lower, i / 2);
}

/// sums += part, with the scale of each of a lane's two rows.
__device__ inline void add_scaled(const float (&part)[4], float upper, float lower,
                                  float (&acc)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] += part[i] * (i < 2 ? upper : lower);
}

}  // namespace tandem::cuda
