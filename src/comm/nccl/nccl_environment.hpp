#pragma once

// NCCL takes these settings from the environment alone, once per process, so both functions precede
// its first call.

#include <string_view>

namespace tandem {

/// Keeps NCCL's log off stdout, and has it connect at start-up. The user's own settings win.
void set_nccl_defaults();

/// NCCL refuses two ranks on one GPU of one host. This makes the rank pose as a host of its own,
/// reached through sockets. All ranks must do the same.
void pose_as_separate_host(std::string_view host, int rank);

}  // namespace tandem
