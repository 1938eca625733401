#pragma once

#include <algorithm>
#include <vector>

namespace tandem {

/// Of an even count, the upper of the middle two.
inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace tandem
