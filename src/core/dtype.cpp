#include "core/dtype.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace tandem {
namespace {

constexpr uint32_t kSign = 0x8000'0000;
constexpr uint32_t kInfinity = 0x7f80'0000;

uint32_t keep_float32(uint32_t bits) { return bits; }

uint32_t widen_bfloat16(uint16_t half) { return uint32_t{half} << 16; }

uint16_t narrow_bfloat16(uint32_t bits) {
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return ((bits & ~kSign) > kInfinity ? bits | 0x40'0000 : rounded) >> 16;
}

uint32_t widen_float16(uint16_t half) {
  const uint32_t sign = (uint32_t{half} << 16) & kSign;
  const uint32_t shifted = (half & 0x7fffU) << 13;
  if ((half & 0x7c00) == 0x7c00) return sign | kInfinity | shifted;
  if ((half & 0x7c00) != 0) return sign | (shifted + (112U << 23));
  return sign | std::bit_cast<uint32_t>(static_cast<float>(half & 0x3ff) * 0x1p-24F);
}

uint16_t narrow_float16(uint32_t bits) {
  const uint32_t sign = (bits & kSign) >> 16;
  const uint32_t magnitude = bits & ~kSign;
  if (magnitude > kInfinity) return sign | 0x7e00;
  if (magnitude >= std::bit_cast<uint32_t>(65520.0F)) return sign | 0x7c00;
  if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
    // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff);
  }
  return sign | ((magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13);
}

/// Its bits are those of a float16 that is 256 times smaller.
uint32_t widen_float8(uint8_t byte) {
  const uint16_t sign = (byte & 0x80) << 8;
  if ((byte & 0x7f) == 0x7f) return widen_float16(sign | 0x7e00);
  return std::bit_cast<uint32_t>(std::bit_cast<float>(widen_float16(sign | (byte & 0x7f) << 7)) *
                                 256);
}

uint8_t narrow_float8(uint32_t bits) {
  const uint32_t sign = (bits & kSign) >> 24;
  const uint32_t magnitude = std::min(bits & ~kSign, std::bit_cast<uint32_t>(kLargestFloat8));
  // Floats near 2^14 are 2^-9 apart, as its subnormals are.
  const uint32_t small = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 0xf;
  const uint32_t normal = (magnitude - (120U << 23) + 0x7'ffff + ((magnitude >> 20) & 1)) >> 20;
  const uint32_t finite = magnitude < std::bit_cast<uint32_t>(0x1p-6F) ? small : normal;
  return sign | ((bits & ~kSign) > kInfinity ? 0x7f : finite);
}

template <typename From, typename To>
void map_values(const void* from, void* to, size_t count, auto function) {
  for (size_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, static_cast<const std::byte*>(from) + i * sizeof(From), sizeof(From));
    const To result = function(value);
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(To), &result, sizeof(To));
  }
}

template <typename From>
void convert_from(const void* from, void* to, DType to_type, size_t count, auto widen) {
  if (to_type == DType::kFloat32) {
    map_values<From, uint32_t>(from, to, count, widen);
  } else if (to_type == DType::kBFloat16) {
    map_values<From, uint16_t>(from, to, count, [&](From x) { return narrow_bfloat16(widen(x)); });
  } else {
    map_values<From, uint16_t>(from, to, count, [&](From x) { return narrow_float16(widen(x)); });
  }
}

/// Looks each code up, which is many times faster than the branches that widen and narrow it.
template <auto Narrow>
void convert_float8(const void* from, void* to, size_t count) {
  using To = decltype(Narrow(0));
  static const std::array<To, 256> table = [] {
    std::array<To, 256> values{};
    for (size_t code = 0; code < values.size(); ++code) values[code] = Narrow(widen_float8(code));
    return values;
  }();
  map_values<uint8_t, To>(from, to, count, [](uint8_t code) { return table[code]; });
}

}  // namespace

void convert(const void* from, DType from_type, void* to, DType to_type, size_t count) {
  if (from_type == to_type) {
    std::copy_n(static_cast<const std::byte*>(from), count * size_of(to_type),
                static_cast<std::byte*>(to));
  } else if (to_type == DType::kFloat8) {
    map_values<uint32_t, uint8_t>(from, to, count, [](uint32_t x) { return narrow_float8(x); });
  } else if (from_type == DType::kFloat32) {
    convert_from<uint32_t>(from, to, to_type, count, [](uint32_t x) { return x; });
  } else if (from_type == DType::kBFloat16) {
    convert_from<uint16_t>(from, to, to_type, count, [](uint16_t x) { return widen_bfloat16(x); });
  } else if (from_type == DType::kFloat16) {
    convert_from<uint16_t>(from, to, to_type, count, [](uint16_t x) { return widen_float16(x); });
  } else if (to_type == DType::kFloat32) {
    convert_float8<keep_float32>(from, to, count);
  } else if (to_type == DType::kBFloat16) {
    convert_float8<narrow_bfloat16>(from, to, count);
  } else {
    convert_float8<narrow_float16>(from, to, count);
  }
}

}  // namespace tandem
