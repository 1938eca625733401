#pragma once

#include <memory>

#include "comm/control.hpp"
#include "comm/group.hpp"

namespace tandem {

/// Joins `members`, ranks of `control` that include this one, over host memory. Sums are fp32, and
/// travel as `wire_type`. `meanwhile` is a moment's work, done again and again during a wait.
std::unique_ptr<Group> make_host_group(Control& control, std::vector<int> members, DType wire_type,
                                       std::function<void()> meanwhile = {});

}  // namespace tandem
