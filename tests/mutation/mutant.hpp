#pragma once

// What sites.py puts into its copy of the kernels. That copy holds every mutant, and
// TANDEM_MUTANT turns one on. `a < b` becomes `a < at<N> < b`, which keeps its precedence.

#include <cstdint>
#include <functional>
#include <type_traits>

namespace tandem::mutant {

/// Called only where the mutant would change something, which it records.
bool is_on(int id);

/// Records that the mutant is compiled in: the operands' types decide that.
bool declare(int id);
template <int kId>
inline const bool kDeclared = declare(kId);

template <int kId, typename T>
constexpr T choose(T original, T mutated) {
  static_cast<void>(&kDeclared<kId>);
  return !std::is_constant_evaluated() && mutated != original && is_on(kId) ? mutated : original;
}

template <int kId>
struct Site {};
template <int kId>
inline constexpr Site<kId> at{};

template <int kId, typename T>
struct Left {
  T value;
};

/// Mutant kId moves the bound `b` up by one, and the next moves it down.
template <int kId, typename Use, typename A, typename B>
constexpr auto with_bound(Use use, A a, B b) {
  if constexpr (std::is_integral_v<A> && std::is_integral_v<B>) {
    const auto original = use(a, b);
    const auto raised = choose<kId, decltype(use(a, b))>(original, use(a, b + 1));
    return raised != original ? raised
                              : choose<kId + 1, decltype(use(a, b))>(original, use(a, b - 1));
  } else {
    return use(a, b);
  }
}

#define TANDEM_BOUND(op, Use)                          \
  template <int kId, typename A>                       \
  constexpr Left<kId, A> operator op(A a, Site<kId>) { \
    return {a};                                        \
  }                                                    \
  template <int kId, typename A, typename B>           \
  constexpr bool operator op(Left<kId, A> a, B b) {    \
    return with_bound<kId>(std::Use<>(), a.value, b);  \
  }
TANDEM_BOUND(<, less)
TANDEM_BOUND(<=, less_equal)
TANDEM_BOUND(>, greater)
TANDEM_BOUND(>=, greater_equal)
#undef TANDEM_BOUND

template <int kId, typename A, typename B>
constexpr auto min(A a, B b) {
  return with_bound<kId>([](auto x, auto y) { return y < x ? y : x; }, a, b);
}

template <int kId, typename A>
constexpr Left<kId, A> operator*(A a, Site<kId> /*site*/) {
  return {a};
}

/// The mutant computes a 64-bit product in 32 bits.
template <int kId, typename A, typename B>
constexpr auto operator*(Left<kId, A> a, B b) {
  const auto product = a.value * b;
  if constexpr (std::is_same_v<decltype(product), const int64_t>) {
    return choose<kId, int64_t>(product, static_cast<int32_t>(product));
  } else {
    return product;
  }
}

}  // namespace tandem::mutant
