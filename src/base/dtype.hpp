#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tandem {

/// kFloat8 is e4m3fn, which only weights have, each beside a scale.
enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kFloat8 };

constexpr size_t size_of(DType type) {
  if (type == DType::kFloat8) return 1;
  return type == DType::kFloat32 ? 4 : 2;
}

/// As PyTorch and `--dtype` spell it.
constexpr std::string_view name_of(DType type) {
  switch (type) {
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat16:
      return "float16";
    case DType::kFloat8:
      return "float8_e4m3fn";
    default:
      return "float32";
  }
}

/// Converts `count` host values, rounding to nearest even. Neither pointer need be aligned.
/// Only kFloat8 converts to kFloat8.
void convert(const void* from, DType from_type, void* to, DType to_type, size_t count);

}  // namespace tandem
