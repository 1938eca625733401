#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels call isnan() and such unqualified

#include <bit>
#include <cstdint>
#include <type_traits>

// Part of the prelude: the device functions that involve one thread only. The fast approximations
// are exact here.

inline float __fdividef(float x, float y) { return x / y; }
inline float __fmul_rn(float x, float y) { return x * y; }

inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }

template <typename T>
T __ldg(const T* address) {
  return *address;
}

// As in CUDA, operands of mixed sign compare as unsigned, and a NaN operand is ignored.

template <typename A, typename B, typename Common = decltype(A{} + B{})>
Common min(A a, B b) {
  if constexpr (std::is_floating_point_v<Common>) return std::fmin(a, b);
  return static_cast<Common>(b) < static_cast<Common>(a) ? b : a;
}

template <typename A, typename B, typename Common = decltype(A{} + B{})>
Common max(A a, B b) {
  if constexpr (std::is_floating_point_v<Common>) return std::fmax(a, b);
  return static_cast<Common>(a) < static_cast<Common>(b) ? b : a;
}
