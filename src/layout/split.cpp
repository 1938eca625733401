#include "layout/split.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace tandem {

Range split(int64_t count, int64_t parts, int64_t index, int64_t unit) {
  // Spreading the remainder, rather than putting it first, makes the cuts for 2n parts include
  // those for n, and so keeps whole groups of heads together.
  const auto cut = [&](int64_t at) {
    return std::min(ceil_div(ceil_div(count, unit) * at, parts) * unit, count);
  };
  return {cut(index), cut(index + 1)};
}

Range split(int64_t count, std::span<const double> shares, int64_t index, int64_t unit) {
  if (all_equal(shares)) return split(count, std::ssize(shares), index, unit);
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  const auto cut = [&](int64_t at) {
    const double before = std::accumulate(shares.begin(), shares.begin() + at, 0.0);
    const auto units = static_cast<double>(ceil_div(count, unit));
    return std::min<int64_t>(std::llround(units * (before / total)) * unit, count);
  };
  return {cut(index), cut(index + 1)};
}

bool all_equal(std::span<const double> shares) {
  return std::ranges::adjacent_find(shares, std::not_equal_to()) == shares.end();
}

}  // namespace tandem
