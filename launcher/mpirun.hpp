#pragma once

#include <string>
#include <vector>

#include "launcher/invocation.hpp"

namespace tandem::cli {

/// If the command line asks for other ranks or hosts, replaces this process with an mpirun that
/// runs the same `arguments` on each. Otherwise returns.
void start_ranks_if_asked(const Invocation& invocation, const std::vector<std::string>& arguments);

}  // namespace tandem::cli
