#pragma once

#include <string>
#include <vector>

#include "util/poll.hpp"

namespace tandem::cli {

struct Supervision {
  /// How long mpirun may take to start a rank. It would wait for ever for a host that ssh reaches
  /// but that cannot connect back.
  Seconds start_timeout{};
  /// Whether SIGTERM and SIGINT are the job's ordinary end, as for a server.
  bool runs_until_stopped = false;
};

/// Runs `mpirun` as a child, and makes the job behave as one process does: a failed write to
/// stdout is an error, a slow reader holds rank 0 back, and signals and exit statuses are the same.
[[noreturn]] void supervise(std::vector<std::string> mpirun, const Supervision& options);

/// A rank's sign to its supervisor, if it has one.
void announce_start();

}  // namespace tandem::cli
