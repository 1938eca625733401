#pragma once

#include <functional>
#include <thread>

namespace tandem::cli {

/// While it lives, SIGTERM and SIGINT call `act` with their number, on a thread of its own. There
/// may be one at a time.
class StopSignals {
 public:
  explicit StopSignals(std::function<void(int)> act);
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// Ends the process as `signal` does by default.
  static void die_of(int signal);

 private:
  std::thread thread_;
};

}  // namespace tandem::cli
