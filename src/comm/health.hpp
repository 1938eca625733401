#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "base/reporter.hpp"
#include "comm/control.hpp"
#include "comm/diagnosis.hpp"
#include "tandem/error.hpp"

namespace tandem {

/// A fault that rank 0 has found or been told of, and so will report itself.
struct RelayedFault : Error {
  explicit RelayedFault(const std::string& message) : Error(ErrorKind::kRank, message) {}
};

/// Watches the thread that makes it, and trades heartbeats with the other ranks, from a thread of
/// its own. On a fault anywhere, every wait in `control` throws it, on every rank that can be told.
class Health {
 public:
  using FaultHandler = std::function<void(const std::exception_ptr&, const Error&)>;

  /// `on_fault` is called at most once, perhaps while the watched thread is stuck.
  Health(Control& control, Reporter reporter, FaultHandler on_fault);
  /// Collective, unless there has been a fault.
  ~Health();
  Health(const Health&) = delete;
  Health& operator=(const Health&) = delete;

  /// Declares a fault of this rank's own.
  void raise(const std::exception_ptr& fault);
  /// This rank is leaving with an error that the others should have too. One that does not leave
  /// soon takes it for a fault.
  void leave_with(const std::exception_ptr& error);
  /// Names a rank that has missed its last few heartbeats, unless this one was itself just frozen.
  std::optional<std::string> roll_call();

 private:
  struct Note;

  void run();
  void rest(std::unique_lock<std::mutex>& lock);
  void notice_freeze();
  void read_notes();
  void observe(Seconds passed);
  void judge();
  void tell(const Note& note);
  void declare(const std::exception_ptr& fault, const std::string& for_others);

  Control& control_;
  const Reporter reporter_;
  const FaultHandler on_fault_;
  Vitals vitals_;

  std::mutex mutex_;
  std::condition_variable wake_;
  Diagnosis diagnosis_;
  Condition own_;
  uint64_t progress_count_ = 0;
  uint64_t breath_count_ = 0;
  Seconds since_breath_{};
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

  std::thread thread_;
};

}  // namespace tandem
