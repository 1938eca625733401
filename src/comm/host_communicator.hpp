#pragma once

#include <memory>

#include "comm/communicator.hpp"
#include "comm/control.hpp"

namespace tandem {

/// Joins `members`, ranks of `control` that include this one, over host memory. Sums are fp32, and
/// travel as `wire_type`, where kInt8 stands for Int8Groups. A wait calls `read_ahead` until that
/// has no more to do.
std::unique_ptr<Communicator> make_host_communicator(Control& control, std::vector<int> members,
                                                     DType wire_type,
                                                     std::function<bool()> read_ahead = {});

/// Whether CPU ranks all-reduce `bytes` in one round, in which all send everything, and not in two
/// lean ones. Between two ranks one round moves no more bytes than two would.
constexpr bool reduces_in_one_round(int ranks, double bytes) {
  constexpr double kMostTraffic = 32768;
  return ranks == 2 || bytes * (ranks - 1) <= kMostTraffic;
}

}  // namespace tandem
