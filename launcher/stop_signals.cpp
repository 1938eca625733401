#include "launcher/stop_signals.hpp"

#include <semaphore.h>

#include <atomic>
#include <csignal>

namespace tandem::cli {
namespace {

constexpr int kSignals[] = {SIGTERM, SIGINT};

// All that a signal handler may touch.
sem_t arrived;
std::atomic<int> latest;

void note(int signal) {
  latest = signal;
  sem_post(&arrived);
}

}  // namespace

StopSignals::StopSignals(std::function<void(int)> act) {
  sem_init(&arrived, 0, 0);
  thread_ = std::thread([act = std::move(act)] {
    for (;;) {
      if (sem_wait(&arrived) != 0) continue;
      const int signal = latest;
      if (signal == 0) return;
      act(signal);
    }
  });
  for (const int signal : kSignals) std::signal(signal, note);
}

StopSignals::~StopSignals() {
  for (const int signal : kSignals) std::signal(signal, ignored_afterwards_ ? SIG_IGN : SIG_DFL);
  note(0);
  thread_.join();
}

void StopSignals::die_of(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace tandem::cli
