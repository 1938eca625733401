#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tandem {

enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  // Codes of weights, each beside a scale.
  kFloat8,  // e4m3fn
  kFloat4,  // e2m1
  kUInt4,
  kUInt8,
  // Only in a checkpoint, where they hold codes.
  kInt8,
  kInt32,
};

constexpr int bits_of(DType type) {
  constexpr int kBits[] = {32, 16, 16, 8, 4, 4, 8, 8, 32};
  return kBits[static_cast<int>(type)];
}

/// Not of a 4-bit type.
constexpr size_t size_of(DType type) { return bits_of(type) / 8; }

constexpr bool is_integer(DType type) { return type >= DType::kUInt4; }

/// As PyTorch and `--dtype` spell it.
constexpr std::string_view name_of(DType type) {
  constexpr std::string_view kNames[] = {"float32",       "bfloat16",      "float16",
                                         "float8_e4m3fn", "float4_e2m1fn", "uint4",
                                         "uint8",         "int8",          "int32"};
  return kNames[static_cast<int>(type)];
}

inline constexpr float kLargestFloat8 = 448;

/// Converts `count` host floats of 8 bits or more, rounding to nearest even. Neither pointer need
/// be aligned. Only kFloat32 converts to kFloat8, and saturates.
void convert(const void* from, DType from_type, void* to, DType to_type, size_t count);

}  // namespace tandem
