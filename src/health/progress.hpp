#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "health/device_progress.hpp"

namespace tandem {

enum class Phase : uint8_t { kStarting, kLoading, kServing, kEnding };

/// What a thread waits for.
struct alignas(8) Awaited {
  enum class Kind : int32_t { kNothing, kWork, kDevice, kRank, kStage };

  Kind kind = Kind::kNothing;
  int32_t peer = -1;

  static Awaited work() { return {Kind::kWork}; }
  static Awaited device() { return {Kind::kDevice}; }
  static Awaited rank(int peer) { return {Kind::kRank, peer}; }
  /// A rank of another stage, which is expected to take its time.
  static Awaited stage(int peer) { return {Kind::kStage, peer}; }
};

/// The progress of a rank's working thread, for the health monitor to watch. Reports from other
/// threads are ignored, as they would hide a stuck one.
class ProgressTracker {
  template <typename T>
  class Scoped {
   public:
    Scoped(ProgressTracker& owner, std::atomic<T>& field, T value) : owner_(owner), field_(field) {
      if (owner.is_worker()) outer_ = field.exchange(value);
    }
    ~Scoped() {
      owner_.advance();
      if (outer_) field_ = *outer_;
    }
    Scoped(const Scoped&) = delete;
    Scoped& operator=(const Scoped&) = delete;

   private:
    ProgressTracker& owner_;
    std::atomic<T>& field_;
    std::optional<T> outer_;
  };

 public:
  explicit ProgressTracker(int ranks) : heard_(ranks) {}

  /// Makes the caller the working thread.
  void follow_this_thread() {
    worker_ = std::this_thread::get_id();
    advance();
  }
  /// Some work got done.
  void advance() { bump(progress_); }
  /// A wait is still being polled.
  void polled() { bump(polls_); }
  /// Data came from `peer`, whose heartbeats may be queued behind more of it.
  void heard_from(int peer) { heard_[peer].store(true, kRelaxed); }
  void enter(Phase phase) {
    phase_ = phase;
    advance();
  }
  /// The work runs on a device, whose progress any thread may `read`. Empty once it does not.
  void use_device(std::function<DeviceProgress()> read) {
    const std::lock_guard lock(device_mutex_);
    read_device_ = std::move(read);
  }

  /// While the result lives, the thread waits for something.
  [[nodiscard]] Scoped<Awaited> waiting(Awaited awaited) { return {*this, awaited_, awaited}; }
  /// While the result lives, the thread may show no progress for `seconds` longer than usual. It is
  /// for libraries that are slow when healthy, and for waits with a deadline of their own.
  [[nodiscard]] Scoped<float> excused(float seconds = 1e30F) { return {*this, excuse_, seconds}; }

  // For the monitor.

  uint64_t progress_count() const { return progress_; }
  uint64_t poll_count() const { return polls_; }
  Phase phase() const { return phase_; }
  Awaited awaited() const { return awaited_; }
  float excuse() const { return excuse_; }
  bool take_heard(int peer) { return heard_[peer].exchange(false); }
  std::optional<DeviceProgress> device_progress() {
    const std::lock_guard lock(device_mutex_);
    return read_device_ ? std::optional(read_device_()) : std::nullopt;
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  bool is_worker() const { return worker_.load(kRelaxed) == std::this_thread::get_id(); }
  /// Only the working thread writes, so this needs no locked instruction.
  void bump(std::atomic<uint64_t>& count) const {
    if (is_worker()) count.store(count.load(kRelaxed) + 1, kRelaxed);
  }

  std::atomic<std::thread::id> worker_ = std::this_thread::get_id();
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<uint64_t> polls_ = 0;
  std::atomic<Phase> phase_ = Phase::kStarting;
  std::atomic<Awaited> awaited_{Awaited{}};
  std::atomic<float> excuse_ = 0;
  std::vector<std::atomic<bool>> heard_;  // by rank
  std::mutex device_mutex_;
  std::function<DeviceProgress()> read_device_;
};

inline void note_progress(ProgressTracker* tracker) {
  if (tracker != nullptr) tracker->advance();
}

}  // namespace tandem
