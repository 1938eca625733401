#include "launcher/stop_signals.hpp"

#include <semaphore.h>

#include <atomic>
#include <csignal>

namespace tandem::cli {
namespace {

constexpr int kSignals[] = {SIGTERM, SIGINT, kForwardedStop};

// All that a signal handler may touch.
sem_t arrived;
std::atomic<StopSignal> latest;
static_assert(decltype(latest)::is_always_lock_free);

void note(StopSignal signal) {
  latest = signal;
  sem_post(&arrived);
}

}  // namespace

StopSignals::StopSignals(std::function<void(StopSignal)> act) {
  sem_init(&arrived, 0, 0);
  thread_ = std::thread([act = std::move(act)] {
    for (;;) {
      if (sem_wait(&arrived) != 0) continue;
      const StopSignal signal = latest;
      if (signal.number == 0) return;
      act(signal);
    }
  });
  struct sigaction action {};
  action.sa_sigaction = [](int number, siginfo_t* info, void*) { note({number, info->si_pid}); };
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : kSignals) sigaction(signal, &action, nullptr);
}

StopSignals::~StopSignals() {
  for (const int signal : kSignals) {
    std::signal(signal, ignored_afterwards_ || signal == kForwardedStop ? SIG_IGN : SIG_DFL);
  }
  note({});
  thread_.join();
}

void StopSignals::die_of(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace tandem::cli
