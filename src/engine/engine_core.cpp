#include "engine/engine_core.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstdio>

#include "engine/roles.hpp"
#include "runtime/startup_checks.hpp"

namespace tandem {
namespace {

/// How long the engine's thread gets to end after a fault.
constexpr Seconds kUnwinding{1};

void print_warnings(LogLevel level, std::string_view line) {
  if (level >= LogLevel::kWarning) fmt::print(stderr, "tandem: warning: {}\n", line);
}

Workload workload_of(const Request& request, const InputProcessor& input, int64_t context) try {
  const Submission typical = input.accept(request, static_cast<int>(context)).submission;
  // `max_tokens` is only a limit, unless nothing else can end the answer.
  const int64_t usual = std::max<int64_t>(Workload().output_len, typical.min_tokens);
  return {std::ssize(typical.prompt), typical.stop_tokens.empty()
                                          ? typical.max_tokens
                                          : std::min<int64_t>(usual, typical.max_tokens)};
} catch (const Error&) {
  return {};  // Engine::generate says what is wrong, and to the caller who sent it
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
  const auto on_fault = [this](const std::exception_ptr& fault, const Error& error) {
    guarded(options_.on_fault)(error);
    fail(fault);
  };
  try {
    if (HealthMonitor* shared = transport ? transport->monitor : nullptr) {
      const std::shared_ptr<void> told = shared->also_tell(on_fault);
      shared->control().progress().follow_this_thread();
      load_and_serve(shared->control(), *shared);
    } else {
      // A time-out that makes no sense is refused below, where all ranks can hear of it.
      const double asked = options_.stall_timeout_seconds;
      Control control(std::move(transport),
                      Seconds(asked > 0 ? asked : EngineOptions().stall_timeout_seconds));
      HealthMonitor health(control, guarded_reporter(), on_fault);
      load_and_serve(control, health);
    }
  } catch (...) {
    fail(std::current_exception());
  }
  requests_.close(std::make_exception_ptr(
      Error(ErrorKind::kStopped, "the engine was destroyed before the answer ended")));
  set(finished_);
}

void EngineCore::load_and_serve(Control& control, HealthMonitor& health) try {
  check_builds_agree(control);
  control.together([&] { check_options(options_); });
  Rank rank(options_, control, guarded_reporter(),
            [&](const auto& folder, const Config& config, const ModelSpec& spec) {
              if (std::string& tokenizer = options_.tokenizer; !tokenizer.empty()) {
                tokenizer = locate_tokenizer(tokenizer, guarded_reporter(), &control.progress(),
                                             options_.download_dir);
              }
              input_processor_.emplace(folder, config, spec.shape.vocab, options_);
              if (control.size() == 1 || !options_.typical_request) return Workload();
              return workload_of(*options_.typical_request, *input_processor_, spec.context);
            });
  info_ = rank.info();
  const TextCodec* codec = input_processor_ ? input_processor_->codec() : nullptr;
  if (codec != nullptr) {
    info_.has_tokenizer = true;
    info_.chat_template = codec->chat_template();
    info_.has_chat_template = codec->has_chat_template();
    info_.special_tokens = codec->special_tokens();
  }
  limits_ = rank.limits();
  control.progress().enter(Phase::kServing);
  set(loaded_);
  try {
    play_role(rank, requests_, input_processor_ ? &*input_processor_ : nullptr);
  } catch (...) {
    health.raise(std::current_exception());
    rank.abandon();
    // MPI cannot take a send back, so its memory stays for as long as the Engine does.
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return released_; });
  }
  control.progress().enter(Phase::kEnding);
} catch (...) {
  health.leave_with(std::current_exception());
  throw;
}

void EngineCore::fail(const std::exception_ptr& fault) {
  requests_.close(fault);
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
  requests_.post_stop();
  set(released_);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_ || fault_; });
  const bool finished = changed_.wait_for(lock, kUnwinding, [&] { return finished_; });
  silenced_ = true;
  return finished;
}

}  // namespace tandem
