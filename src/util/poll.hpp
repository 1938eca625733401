#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace tandem {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Calls `ready` until it returns true, or until `deadline` has passed, which returns false.
/// It spins for `spin`, as waking costs more than a short wait, and then sleeps ever longer.
template <typename Ready>
bool poll_until(Ready&& ready, Seconds spin, Seconds deadline = Seconds::max()) {
  if (ready()) return true;
  const Clock::time_point start = Clock::now();
  while (!ready()) {
    const Seconds waited = Clock::now() - start;
    if (waited > deadline) return false;
    if (waited < spin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 64, Seconds(0.005)));
    }
  }
  return true;
}

}  // namespace tandem
