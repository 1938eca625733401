#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "health/progress.hpp"
#include "util/poll.hpp"

namespace tandem {

/// What a rank's heartbeat says of its working thread.
struct Condition {
  Phase phase = Phase::kStarting;
  Awaited awaited;
  Seconds since_progress{};
  // Totals, while serving.
  Seconds computing{};
  Seconds waiting_for_ranks{};
  // Of a rank that serves on a GPU.
  std::optional<Activity> gpu;
  Seconds since_mark{};

  bool gpu_waits() const { return gpu && gpu != Activity::kIdle && gpu != Activity::kComputing; }
};

/// Such as "loading its weights".
std::string activity_of(const Condition& condition);

/// Decides, from heartbeats alone, whether something is wrong and whose fault it is. It has no
/// threads or I/O, and its time is what it is told has passed.
class Diagnosis {
 public:
  /// `names` are such as "rank 1 on gpu2". Rank 0 watches all the others, and they watch it.
  Diagnosis(std::vector<std::string> names, int self, Seconds timeout);

  bool watches(int peer) const { return peer != self_ && (self_ == 0 || peer == 0); }

  void pass(Seconds time);
  void heard(int rank) { ranks_[rank].silence = {}; }
  /// Also for this rank itself.
  void heard(int rank, const Condition& condition);
  void left(int rank) { ranks_[rank].left = true; }
  /// Its silence then counts at once.
  void died(int rank) { ranks_[rank].dead = true; }
  bool all_left() const;

  /// Names a watched rank that has been silent for `limit`.
  std::optional<std::string> silence(Seconds limit) const;
  /// Names two live ranks between which nothing moves, although one waits for the other.
  std::optional<std::string> deadlock(std::string_view nccl_remedy = {}) const;
  /// Says that this rank's own GPU has stopped in the middle of its computing.
  std::optional<std::string> hung_gpu() const;
  /// Says that its GPU waits in a collective, when a rank at fault would have been named by now.
  std::optional<std::string> hung_collective(std::string_view nccl_remedy) const;
  /// Names a rank that keeps the others waiting, the first time that it does.
  std::optional<std::string> straggler();

 private:
  struct Known {
    Condition latest;
    Condition at_window_start;
    Seconds silence{};
    bool left = false;
    bool dead = false;
    bool called_slow = false;
  };

  bool blocked(int rank) const;

  std::vector<std::string> names_;
  int self_;
  Seconds timeout_;
  std::vector<Known> ranks_;
  Seconds window_{};
};

}  // namespace tandem
