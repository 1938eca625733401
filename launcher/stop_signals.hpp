#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <thread>

namespace tandem::cli {

/// mpirun passes this on to the ranks, where it would answer SIGTERM and SIGINT by killing them.
constexpr int kForwardedStop = SIGUSR1;

struct StopSignal {
  int number;
  pid_t sender;
};

/// While it lives, SIGTERM, SIGINT and kForwardedStop call `act`, on a thread of its own. There may
/// be one at a time.
class StopSignals {
 public:
  explicit StopSignals(std::function<void(StopSignal)> act);
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// Once this object is gone, the signals are ignored instead of ending the process.
  void ignore_afterwards() { ignored_afterwards_ = true; }

  /// Ends the process as `signal` does by default.
  static void die_of(int signal);

 private:
  bool ignored_afterwards_ = false;
  std::thread thread_;
};

}  // namespace tandem::cli
