#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#include "engine/input_processor.hpp"
#include "engine/request_queue.hpp"
#include "health/monitor.hpp"

namespace tandem {

/// What an Engine shares with its thread. That thread may be stuck for ever, so no caller's wait
/// depends on it after a fault, and this may outlive the Engine.
class EngineCore {
 public:
  explicit EngineCore(const EngineOptions& options);

  /// The engine's thread: loads the model, serves, and frees it once released.
  void run(std::shared_ptr<Transport> transport);

  // Both throw the engine's fault.
  void await_loading();
  void await_ending();
  /// Stops the engine, after which no callback is called. False if its thread is stuck.
  bool release();

  RequestQueue& requests() { return requests_; }
  // Once loaded.
  const EngineInfo& info() const { return info_; }
  const SchedulerLimits& limits() const { return limits_; }
  const InputProcessor& input_processor() const { return *input_processor_; }

 private:
  void load_and_serve(Control& control, HealthMonitor& health);
  void fail(const std::exception_ptr& fault);
  void set(bool& flag);
  void await(const bool& flag);
  template <typename... Arguments>
  std::function<void(Arguments...)> guarded(const std::function<void(Arguments...)>& callback);
  Reporter guarded_reporter();

  EngineOptions options_;
  RequestQueue requests_;
  EngineInfo info_;
  SchedulerLimits limits_;
  std::optional<InputProcessor> input_processor_;  // on rank 0

  std::mutex mutex_;
  std::condition_variable changed_;
  std::exception_ptr fault_;
  bool loaded_ = false;
  bool released_ = false;
  bool finished_ = false;

  std::timed_mutex callback_mutex_;
  std::atomic<bool> silenced_ = false;
};

}  // namespace tandem
