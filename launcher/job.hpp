#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "health/monitor.hpp"
#include "launcher/console.hpp"
#include "launcher/stop_signals.hpp"
#include "tandem/engine.hpp"

namespace tandem::cli {

/// This process as one of the job's ranks. It initialises MPI only if a launcher started it.
class Job {
 public:
  /// The ranks watch each other from here on, with this time-out.
  explicit Job(Seconds stall_timeout);
  ~Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  int size() const { return control_->size(); }
  bool leads() const { return control_->rank() == 0; }
  Control& control() { return *control_; }
  /// The network interfaces that this rank has given MPI and NCCL.
  const std::string& interfaces() const { return interfaces_; }
  Console& console() { return *console_; }
  void set_log_level(LogLevel level);
  /// On rank 0: whether a failed write to stdout would fail the job.
  bool output_is_checked() const;
  /// For commands that stream tokens to stdout.
  void warn_if_output_is_held();

  /// Runs `work` on every rank. If it throws on any, all throw the same error.
  void on_all(const std::function<void()>& work) { control_->together(work); }
  /// The same, for work that only rank 0 does.
  void on_leader(const std::function<void()>& work);

  /// Loads the model on every rank, and runs `work` on rank 0 while the others serve it. Progress
  /// goes to the console, and to any `on_progress`.
  void with_engine(EngineOptions options, const std::function<void(Engine&)>& work);
  /// Names a rank that has fallen silent, before that is a fault.
  std::optional<std::string> suspicion() { return health_ ? health_->suspicion() : std::nullopt; }
  /// How long that loading took.
  Seconds load_time() const { return load_time_; }

  /// While the result lives, the StopSignals call `act`, on another thread, in place of ending
  /// the process.
  [[nodiscard]] std::shared_ptr<void> on_stop_signal(std::function<void(StopSignal)> act);
  /// On the other ranks, SIGTERM and SIGINT do nothing from now on: rank 0 will release them, and
  /// may do so before their own signal arrives.
  void leave_stopping_to_leader();

  /// Prints an error that all ranks share, once, and returns the exit status for it.
  int report(const std::exception& error);

 private:
  void handle_signal(StopSignal signal);
  void begin_aborting(const std::exception& fault);
  [[noreturn]] void abort(const std::exception& fault);

  bool uses_mpi_;
  bool writes_directly_ = false;
  bool runs_until_stopped_ = false;
  std::string interfaces_;
  std::shared_ptr<Transport> transport_;
  std::optional<Control> control_;
  std::optional<Console> console_;
  std::optional<HealthMonitor> health_;
  std::atomic<bool> aborting_ = false;
  std::atomic<bool> telling_ = false;  // the other ranks of a fault
  Seconds load_time_{};
  std::mutex stop_mutex_;
  std::function<void(StopSignal)> on_stop_;
  Engine* engine_ = nullptr;  // rank 0's, while it serves
  std::optional<StopSignals> signals_;
};

}  // namespace tandem::cli
