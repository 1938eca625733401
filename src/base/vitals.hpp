#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace tandem {

enum class Phase : uint8_t {
  kStarting,
  kLoading,
  kServing,
  kEnding,
  // Of a thread that leaves the work to an engine's.
  kAwaitingEngine,
  kUsingEngine,
};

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

/// The signs of life of the thread that makes it, for another thread to watch. The static functions
/// speak for the calling thread, and do nothing on one that nobody watches.
class Vitals {
 public:
  explicit Vitals(int ranks) : heard_(ranks), outer_(current()) { current() = this; }
  ~Vitals() { current() = outer_; }
  Vitals(const Vitals&) = delete;
  Vitals& operator=(const Vitals&) = delete;

  /// Some work got done.
  static void progress() {
    if (Vitals* own = current()) bump(own->progress_);
  }
  /// A wait is still being attended to.
  static void breathe() {
    if (Vitals* own = current()) bump(own->breaths_);
  }
  /// Data came from `peer`, whose heartbeats may be queued behind more of it.
  static void heard_from(int peer) {
    Vitals* own = current();
    if (own != nullptr && peer < std::ssize(own->heard_)) own->heard_[peer].store(true, kRelaxed);
  }
  static void enter(Phase phase) {
    if (Vitals* own = current()) own->phase_ = phase;
    progress();
  }

  /// While it lives, the thread waits for something.
  class Waiting {
   public:
    explicit Waiting(Awaited awaited) : own_(current()) {
      if (own_ == nullptr) return;
      outer_ = own_->awaited();
      own_->awaited_.store(awaited, kRelaxed);
    }
    ~Waiting() {
      if (own_ != nullptr) own_->awaited_.store(outer_, kRelaxed);
      progress();
    }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;

   private:
    Vitals* own_;
    Awaited outer_;
  };

  /// While it lives, the thread may show no sign of life for `seconds` longer than usual. It is for
  /// calls into libraries that are slow when healthy, and for waits with a deadline of their own.
  class Excused {
   public:
    explicit Excused(float seconds) : own_(current()) {
      if (own_ != nullptr) outer_ = own_->excuse_.exchange(seconds);
    }
    ~Excused() {
      progress();
      if (own_ != nullptr) own_->excuse_ = outer_;
    }
    Excused(const Excused&) = delete;
    Excused& operator=(const Excused&) = delete;

   private:
    Vitals* own_;
    float outer_ = 0;
  };
  static constexpr float kIndefinitely = 1e30F;

  // For the watcher.

  uint64_t progress_count() const { return progress_; }
  uint64_t breath_count() const { return breaths_; }
  Phase phase() const { return phase_; }
  Awaited awaited() const { return awaited_.load(kRelaxed); }
  float excuse() const { return excuse_; }
  bool take_heard(int peer) { return heard_[peer].exchange(false); }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  static Vitals*& current() {
    thread_local Vitals* vitals = nullptr;
    return vitals;
  }
  /// Only the watched thread writes, so this needs no locked instruction.
  static void bump(std::atomic<uint64_t>& count) {
    count.store(count.load(kRelaxed) + 1, kRelaxed);
  }

  std::atomic<uint64_t> progress_ = 0;
  std::atomic<uint64_t> breaths_ = 0;
  std::atomic<Phase> phase_ = Phase::kStarting;
  std::atomic<Awaited> awaited_{Awaited{}};
  std::atomic<float> excuse_ = 0;
  std::vector<std::atomic<bool>> heard_;  // by rank
  Vitals* outer_;
};

}  // namespace tandem
