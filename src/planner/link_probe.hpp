#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "comm/communicator.hpp"
#include "comm/control.hpp"
#include "planner/cluster.hpp"

namespace tandem {

/// Collective: every rank joins its own `members` at once. A lone member gets null.
using CommunicatorMaker =
    std::function<std::unique_ptr<Communicator>(const std::vector<int>& members)>;

struct MeasuredLink {
  std::string first_host;
  std::string second_host;  // the same, for the link among one host's ranks
  Link link;
};

enum class HostPairs {
  kNeighbours,  // each host and the next, which takes at most three turns
  kAll,         // about a turn for each host
};

/// Times all-reduces that travel as `wire_type`: among the ranks of each host that has several, and
/// then between `pairs` of hosts, several pairs in a turn. Messages grow only until they take about
/// 10 ms, so a turn lasts a few tenths of a second on any link, besides making its groups.
/// Collective; all ranks get the same result.
std::vector<MeasuredLink> probe_links(Backend& backend, Control& control,
                                      const CommunicatorMaker& join, DType wire_type,
                                      HostPairs pairs);

}  // namespace tandem
