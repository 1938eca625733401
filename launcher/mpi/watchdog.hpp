#pragma once

#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <string>
#include <thread>

#include "launcher/mpi/abandon.hpp"
#include "util/poll.hpp"

namespace tandem::cli {

/// Prints `message` and ends the process with status 1 if it lives for longer than `limit`. It is
/// for calls into MPI that wait for ever for a lost rank.
class Watchdog {
 public:
  Watchdog(Seconds limit, std::string message)
      : thread_([limit, message = std::move(message)](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(lock, stop, limit, [] { return false; });
          if (stop.stop_requested()) return;
          std::fprintf(stderr, "tandem: %s\n", message.c_str());
          abandon_job();
        }) {}

 private:
  std::jthread thread_;
};

}  // namespace tandem::cli
