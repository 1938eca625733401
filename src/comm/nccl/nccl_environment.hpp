#pragma once

// NCCL reads these settings once per process, so both functions precede its first use. The user's
// and the site's own settings win.

#include <string_view>

#include <string>
#include "comm/nccl/nccl_api.hpp"
#include "core/reporter.hpp"

namespace tandem {

/// Keeps NCCL's log off stdout and its graphs small, and has it connect at start-up.
void set_nccl_defaults(const NcclApi& api);

/// NCCL refuses two ranks on one GPU of one host. This makes the rank pose as a host of its own,
/// reached through sockets. All ranks must do the same.
void pose_as_separate_host(std::string_view host, int rank);

/// NCCL says which network it uses only in its log. This has the log written to memory. Call it
/// before NCCL's first use.
void capture_nccl_log();
/// Empty if it is not captured.
std::string captured_nccl_log();

/// Whether this host has an InfiniBand or RoCE port that is up.
bool has_active_infiniband();

/// Says which network `log` shows between hosts, and warns of sockets beside `infiniband`.
void report_nccl_network(std::string_view log, bool infiniband, bool leads,
                         const Reporter& reporter);

}  // namespace tandem
