#include "engine/engine_core.hpp"

#include <pthread.h>

#include <cstdio>

#include "engine/roles.hpp"
#include "engine/startup_checks.hpp"

namespace tandem {
namespace {

/// How long the engine's thread gets to end after a fault.
constexpr Seconds kUnwinding{1};

void print_warnings(LogLevel level, std::string_view line) {
  if (level >= LogLevel::kWarning) fmt::print(stderr, "tandem: warning: {}\n", line);
}

}  // namespace

EngineCore::EngineCore(const EngineOptions& options) : options_(options) {
  if (!options_.on_log) options_.on_log = print_warnings;
}

template <typename... Arguments>
std::function<void(Arguments...)> EngineCore::guarded(
    const std::function<void(Arguments...)>& callback) {
  return [this, &callback](Arguments... arguments) {
    // A callback that never returns must not also stop the thread that would report that.
    // GCC 12's ThreadSanitizer does not see a lock that is timed by the steady clock.
    const auto deadline = std::chrono::system_clock::now() + kUnwinding;
    const std::unique_lock lock(callback_mutex_, deadline);
    if (lock && callback && !silenced_) callback(arguments...);
  };
}

Reporter EngineCore::guarded_reporter() {
  return {guarded(options_.on_log), guarded(options_.on_progress)};
}

void EngineCore::run(std::shared_ptr<Transport> transport) {
  pthread_setname_np(pthread_self(), "tandem-engine");
  try {
    // A time-out that makes no sense is refused below, where all ranks can hear of it.
    const bool sensible = options_.stall_timeout_seconds > 0;
    Control control(
        std::move(transport),
        Seconds(sensible ? options_.stall_timeout_seconds : EngineOptions().stall_timeout_seconds));
    Health health(control, guarded_reporter(), [this](const auto& fault, const Error& error) {
      guarded(options_.on_fault)(error);
      fail(fault);
    });
    try {
      load_and_serve(control, health);
    } catch (...) {
      health.leave_with(std::current_exception());
      throw;
    }
  } catch (...) {
    fail(std::current_exception());
  }
  inbox_.close(std::make_exception_ptr(
      Error(ErrorKind::kStopped, "the engine was destroyed before the answer ended")));
  set(finished_);
}

void EngineCore::load_and_serve(Control& control, Health& health) {
  check_builds_agree(control);
  control.together([&] { check_options(options_); });
  Rank rank(options_, control, guarded_reporter());
  info_ = rank.info();
  limits_ = rank.limits();
  intake_ = rank.intake();
  Vitals::enter(Phase::kServing);
  set(loaded_);
  try {
    play_role(rank, inbox_);
  } catch (...) {
    health.raise(std::current_exception());
    rank.abandon();
    // MPI cannot take a send back, so its memory stays for as long as the Engine does.
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return released_; });
  }
  Vitals::enter(Phase::kEnding);
}

void EngineCore::fail(const std::exception_ptr& fault) {
  inbox_.close(fault);
  const std::lock_guard lock(mutex_);
  if (!fault_) fault_ = fault;
  changed_.notify_all();
}

void EngineCore::set(bool& flag) {
  const std::lock_guard lock(mutex_);
  flag = true;
  changed_.notify_all();
}

void EngineCore::await(const bool& flag) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return flag || fault_; });
  if (fault_) std::rethrow_exception(fault_);
}

void EngineCore::await_loading() { await(loaded_); }
void EngineCore::await_ending() { await(finished_); }

bool EngineCore::release() {
  inbox_.post_stop();
  set(released_);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_ || fault_; });
  const bool finished = changed_.wait_for(lock, kUnwinding, [&] { return finished_; });
  silenced_ = true;
  return finished;
}

}  // namespace tandem
