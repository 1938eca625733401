#pragma once

#include <cstdint>

namespace tandem {

/// The half-open interval [begin, end). It may be empty.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool contains(int64_t index) const { return begin <= index && index < end; }
  /// From units to their elements, such as from heads to rows.
  constexpr Range scaled(int64_t unit) const { return {begin * unit, end * unit}; }

  friend constexpr bool operator==(Range, Range) = default;
};

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

}  // namespace tandem
