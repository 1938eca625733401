#pragma once

#include <optional>
#include <string>
#include <vector>

#include "util/poll.hpp"

namespace tandem::cli {

struct Supervision {
  /// How long mpirun may take to start a rank. It would wait for ever for a host that ssh reaches
  /// but that cannot connect back.
  Seconds start_timeout{};
  /// Set for a server, whose ordinary end is SIGTERM or SIGINT: the time that its requests then
  /// get.
  std::optional<Seconds> shutdown_timeout;
  /// Whether to read a chat's turns from the terminal, which ranks cannot reach. Each goes to rank
  /// 0's stdin with a NUL after it.
  bool edits_turns = false;

  /// Whether rank 0 should write its log, and so its signs, to its stdout.
  bool joins_streams() const;
};

/// Runs `mpirun` as a child, and makes the job behave as one process does: a failed write to
/// stdout is an error, a slow reader holds rank 0 back, and signals and exit statuses are the same.
[[noreturn]] void supervise(std::vector<std::string> mpirun, const Supervision& options);

/// These go with the log, where Console escapes every other control code.
enum class Sign : char {
  kStarted = '\x06',
  kServing = '\x02',    ///< Rank 0 now takes kForwardedStop as the request to stop.
  kWantsTurn = '\x05',  ///< Of a chat.
};

/// A rank's sign to its supervisor, if it has one.
void announce(Sign sign);

}  // namespace tandem::cli
