#pragma once

#include <string>
#include <vector>

#include "launcher/invocation.hpp"

namespace tandem::cli {

/// If the command line asks for other ranks or hosts, supervises an mpirun that runs the same
/// `arguments` on each, and exits. Otherwise returns.
void start_ranks_if_asked(const Invocation& invocation, const std::vector<std::string>& arguments);

/// Makes the mpirun that this process starts next listen on loopback alone. Returns the options
/// that it then needs.
std::vector<std::string> keep_mpirun_on_loopback();

}  // namespace tandem::cli
