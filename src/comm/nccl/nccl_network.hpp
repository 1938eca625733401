#pragma once

#include <string>
#include <string_view>

#include "base/reporter.hpp"

namespace tandem {

/// NCCL says which network it uses only in its log. Unless the user has asked for that log, this
/// has it written to memory. Call it before NCCL's first use.
void capture_nccl_log();
/// Empty if it is not captured.
std::string captured_nccl_log();

/// Whether this host has an InfiniBand or RoCE port that is up.
bool has_active_infiniband();

/// Says which network `log` shows between hosts, and warns of sockets beside `infiniband`.
void report_nccl_network(std::string_view log, bool infiniband, bool leads,
                         const Reporter& reporter);

}  // namespace tandem
