#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "comm/control.hpp"
#include "core/reporter.hpp"
#include "health/diagnosis.hpp"
#include "tandem/error.hpp"

namespace tandem {

/// A fault that rank 0 has found or been told of, and so will report itself.
struct RelayedFault : Error {
  explicit RelayedFault(const std::string& message) : Error(ErrorKind::kRank, message) {}
};

/// Watches a rank's working thread, and trades heartbeats with the other ranks, from a thread of
/// its own. On a fault anywhere, every wait in `control` throws it, on every rank that can be told.
class HealthMonitor {
 public:
  using FaultHandler = std::function<void(const std::exception_ptr&, const Error&)>;

  /// `on_fault` is called at most once, perhaps while the watched thread is stuck.
  HealthMonitor(Control& control, Reporter reporter, FaultHandler on_fault);
  /// Collective, unless there has been a fault.
  ~HealthMonitor();
  HealthMonitor(const HealthMonitor&) = delete;
  HealthMonitor& operator=(const HealthMonitor&) = delete;

  Control& control() { return control_; }
  /// While the result lives, `on_fault` is called after the constructor's.
  [[nodiscard]] std::shared_ptr<void> also_tell(FaultHandler on_fault);

  /// Declares a fault of this rank's own.
  void raise(const std::exception_ptr& fault);
  /// This rank is leaving with an error that the others should have too. One that does not leave
  /// soon takes it for a fault.
  void leave_with(const std::exception_ptr& error);
  /// Names a rank that has missed its last few heartbeats, unless this one was itself just frozen.
  std::optional<std::string> roll_call();
  /// Names a rank that has been silent for some seconds, which is not yet a fault.
  std::optional<std::string> suspicion();

 private:
  struct Note;

  void run();
  void rest(std::unique_lock<std::mutex>& lock);
  void notice_freeze();
  bool just_thawed();
  void read_notes();
  void observe(Seconds passed);
  void observe_gpu(const DeviceProgress& device, bool marked, Seconds passed);
  void judge();
  void warn_of_silence();
  void tell(const Note& note);
  void declare(const std::exception_ptr& fault, const std::string& for_others);

  Control& control_;
  const Reporter reporter_;
  std::mutex handlers_mutex_;
  std::vector<FaultHandler> handlers_;
  const std::string nccl_remedy_;
  ProgressTracker& tracker_;

  std::mutex mutex_;
  std::condition_variable wake_;
  Diagnosis diagnosis_;
  Condition own_;
  uint64_t progress_count_ = 0;
  uint64_t poll_count_ = 0;
  uint64_t mark_count_ = 0;
  Seconds since_poll_{};
  Seconds allowance_{};
  std::string last_words_;
  std::string peers_last_words_;
  Seconds since_last_words_{};
  bool leaving_ = false;
  bool failed_ = false;

  // A copy for `roll_call`. MPI can hold the thread above while it complains of a dead peer.
  std::mutex roll_mutex_;
  std::optional<Diagnosis> roll_;
  Clock::time_point roll_time_;
  std::optional<Clock::time_point> resting_since_;
  std::optional<Clock::time_point> thawed_;
  std::optional<std::string> suspicion_;

  std::thread thread_;
};

}  // namespace tandem
