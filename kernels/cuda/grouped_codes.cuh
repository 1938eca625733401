#pragma once

// Dequantising grouped codes in registers. A value is computed in fp32 and rounded once, so every
// kernel, and cuBLAS after them, multiplies by the same 16-bit weights.

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/float8.cuh"
#include "kernels/cuda/tiles.cuh"
#include "kernels/cuda/weight_stack.hpp"

namespace tandem::cuda {

/// A byte of codes.
template <DType kCodeType>
struct Codes {
  static constexpr DType kType = kCodeType;

  uint8_t bits;
};

template <typename W>
inline constexpr bool kIsGrouped = false;
template <DType kType>
inline constexpr bool kIsGrouped<Codes<kType>> = true;

/// The columns in one W.
template <typename W>
inline constexpr int kColumnsIn = 1;
template <DType kType>
inline constexpr int kColumnsIn<Codes<kType>> = 8 / bits_of(kType);

/// A group's scale and zero as they are stored, so that fetching them waits for nothing.
struct StoredGroup {
  uint32_t scale;
  uint32_t zero;  // or the bits of an FP4 row's scale
};

/// `row` counts through the stack.
template <typename W>
__device__ StoredGroup load_group(const WeightStack& weights, int row, int col) {
  const int64_t at = int64_t{row} * weights.col_blocks + (col >> weights.col_shift);
  if constexpr (W::kType == DType::kFloat4) {
    return {__ldg(static_cast<const uint8_t*>(weights.group_scales) + at),
            __float_as_uint(__ldg(weights.scales + row))};
  } else {
    return {weights.scale_type == DType::kFloat32
                ? __ldg(static_cast<const uint32_t*>(weights.group_scales) + at)
                : __ldg(static_cast<const uint16_t*>(weights.group_scales) + at),
            __ldg(weights.zeros + at)};
  }
}

/// Turns one group's codes into values.
template <typename W>
class Dequantizer {
 public:
  /// The words that hold a run of eight codes.
  static constexpr int kRunWords = 2 / kColumnsIn<W>;

  __device__ Dequantizer(const WeightStack& weights, StoredGroup group) {
    if constexpr (W::kType == DType::kFloat4) {
      scale_ = widen(Float8{static_cast<uint8_t>(group.scale)}) * __uint_as_float(group.zero);
    } else {
      const float half = __half2float(__ushort_as_half(static_cast<uint16_t>(group.scale)));
      const float wide =
          __uint_as_float(weights.scale_type == DType::kFloat32 ? group.scale : group.scale << 16);
      scale_ = weights.scale_type == DType::kFloat16 ? half : wide;
      zero_ = as_float(group.zero, 0);
    }
  }

  /// Of the code in byte `index` of a word that has a byte for each.
  __device__ float value(uint32_t bytes, int index) const {
    if constexpr (W::kType == DType::kFloat4) {
      // As for FP8: the exponent and the fraction move to their places in a float.
      const uint32_t code = bytes >> 8 * index;
      return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126F * scale_;
    } else {
      return (as_float(bytes, index) - zero_) * scale_;
    }
  }

  /// Eight neighbouring values of T.
  template <typename T>
  __device__ uint4 run(const uint32_t* words) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kColumnsIn<W> == 2) {
        pairs[i] =
            round_pair<T>(value(words[0] & 0x0f0f'0f0f, i), value(words[0] >> 4 & 0x0f0f'0f0f, i));
      } else {
        pairs[i] =
            round_pair<T>(value(words[i / 2], i % 2 * 2), value(words[i / 2], i % 2 * 2 + 1));
      }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

 private:
  /// 2^23 plus a byte, in one instruction, where a conversion would run at a quarter of the rate.
  __device__ static float as_float(uint32_t bytes, int index) {
    return __uint_as_float(ptx::permute_bytes(bytes, 0x7440 + index, 0x4b00'0000));
  }

  float scale_;
  float zero_ = 0;
};

/// One weight, for kernels that need not be fast. `row` counts through the stack.
template <typename W>
__device__ float grouped_value(const WeightStack& weights, int row, int col) {
  const uint32_t byte =
      static_cast<const W*>(weights.data)[(weights.offset_of(0, row) + col) / kColumnsIn<W>].bits;
  const uint32_t code = kColumnsIn<W> == 2 ? byte >> col % 2 * 4 & 15 : byte;
  return Dequantizer<W>(weights, load_group<W>(weights, row, col)).value(code, 0);
}

/// Calls `run` with values of the activation's type and of a grouped weight's.
template <typename Run>
cudaError_t with_grouped_type(DType activation, DType weight, Run run) {
  return with_activation_type(activation, [&](auto value) {
    if (weight == DType::kUInt4) return run(value, Codes<DType::kUInt4>{});
    if (weight == DType::kUInt8) return run(value, Codes<DType::kUInt8>{});
    return weight == DType::kFloat4 ? run(value, Codes<DType::kFloat4>{}) : cudaErrorInvalidValue;
  });
}

/// The same for a weight that is FP8 or of the activation's type.
template <typename Run>
cudaError_t with_ungrouped_type(DType activation, DType weight, Run run) {
  if (weight != activation && weight != DType::kFloat8) return cudaErrorInvalidValue;
  return with_activation_type(activation, [&](auto value) {
    return weight == activation ? run(value, value) : run(value, Float8{});
  });
}

/// And for any weight.
template <typename Run>
cudaError_t with_weight_type(DType activation, DType weight, Run run) {
  return WeightFormat(weight).grouped() ? with_grouped_type(activation, weight, run)
                                        : with_ungrouped_type(activation, weight, run);
}

}  // namespace tandem::cuda
