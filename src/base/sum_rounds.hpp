#pragma once

namespace tandem {

/// Whether CPU ranks sum `bytes` in one round, in which all send everything, and not in two lean
/// ones. Between two ranks one round moves no more bytes than two would.
constexpr bool sums_in_one_round(int ranks, double bytes) {
  constexpr double kMostTraffic = 32768;
  return ranks == 2 || bytes * (ranks - 1) <= kMostTraffic;
}

}  // namespace tandem
