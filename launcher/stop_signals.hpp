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

  /// Once this object is gone, the signals are ignored instead of ending the process.
  void ignore_afterwards() { ignored_afterwards_ = true; }

  /// Ends the process as `signal` does by default.
  static void die_of(int signal);

 private:
  bool ignored_afterwards_ = false;
  std::thread thread_;
};

}  // namespace tandem::cli
