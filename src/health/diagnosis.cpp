#include "health/diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace tandem {
namespace {

using Kind = Awaited::Kind;

/// A silent or stuck rank blocks the others too, so it gets this long to be found out first.
constexpr Seconds kDeadlockGrace{1.5};

constexpr Seconds kStragglerWindow{4};
/// A straggler computes for this share of a window, while another waits for at least half of it.
constexpr double kStragglerShare = 0.8;

}  // namespace

std::string activity_of(const Condition& condition) {
  if (condition.phase == Phase::kStarting) return "starting up";
  if (condition.phase == Phase::kLoading) return "loading the weights";
  if (condition.phase == Phase::kEnding) return "shutting down";
  return condition.awaited.kind == Kind::kWork ? "waiting for work" : "computing a step";
}

Diagnosis::Diagnosis(std::vector<std::string> names, int self, Seconds timeout)
    : names_(std::move(names)), self_(self), timeout_(timeout), ranks_(names_.size()) {}

void Diagnosis::pass(Seconds time) {
  for (Known& rank : ranks_) rank.silence += time;
  window_ += time;
}

void Diagnosis::heard(int rank, const Condition& condition) {
  ranks_[rank].latest = condition;
  heard(rank);
}

bool Diagnosis::all_left() const {
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (watches(rank) && !ranks_[rank].left) return false;
  }
  return true;
}

std::optional<std::string> Diagnosis::silence(Seconds limit) const {
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const Known& known = ranks_[rank];
    if (!watches(rank) || known.left || (known.silence < limit && !known.dead)) continue;
    return fmt::format(
        "{} has not answered {} for {:.1f} s, and was last {}; it has died or frozen, or the link "
        "between them is cut: check that host's memory, logs and network",
        names_[rank], names_[self_], known.silence.count(), activity_of(known.latest));
  }
  return std::nullopt;
}

bool Diagnosis::blocked(int rank) const {
  const Condition& condition = ranks_[rank].latest;
  return condition.awaited.kind != Kind::kNothing &&
         condition.since_progress >= timeout_ + kDeadlockGrace;
}

std::optional<std::string> Diagnosis::deadlock(std::string_view nccl_remedy) const {
  const auto waits_for_rank = [&](int rank) {
    return blocked(rank) && ranks_[rank].latest.awaited.peer >= 0;
  };
  // A rank that waits for work or for its GPU has other reasons not to answer, unless the work
  // that it waits for is the very thing that was lost.
  for (int first = 0; self_ == 0 && first < std::ssize(ranks_); ++first) {
    int rank = first;
    for (size_t hops = 0; waits_for_rank(rank); ++hops) {
      const int peer = ranks_[rank].latest.awaited.peer;
      const bool unaware = blocked(peer) && ranks_[peer].latest.awaited.kind == Kind::kWork;
      if (unaware || hops == ranks_.size()) {
        return fmt::format(
            "nothing has passed between {} and {} for {:.0f} s while {}, though both are alive; "
            "{}",
            names_[rank], names_[peer], ranks_[rank].latest.since_progress.count(),
            activity_of(ranks_[rank].latest),
            ranks_[rank].latest.gpu_waits() && !unaware
                ? nccl_remedy
                : "check the link and any firewall between them");
      }
      rank = peer;
    }
  }
  return std::nullopt;
}

std::optional<std::string> Diagnosis::hung_gpu() const {
  const Condition& own = ranks_[self_].latest;
  // While its thread waits for another rank, the rest of the step is not queued yet.
  if (own.gpu != Activity::kComputing || own.awaited.kind == Kind::kRank ||
      own.since_mark < timeout_) {
    return std::nullopt;
  }
  return fmt::format(
      "the GPU of {} has hung: it has made no progress for {:.0f} s, and waits for no other rank; "
      "look for Xid errors in dmesg on that host, or raise --stall-timeout if it is only slow",
      names_[self_], own.since_mark.count());
}

std::optional<std::string> Diagnosis::hung_collective(std::string_view nccl_remedy) const {
  const Condition& own = ranks_[self_].latest;
  if (own.gpu != Activity::kCollective || own.since_mark < timeout_ + kDeadlockGrace) {
    return std::nullopt;
  }
  return fmt::format(
      "NCCL has not finished a collective in {:.0f} s, as {} sees it, though every rank is alive "
      "and no GPU has hung; {}",
      own.since_mark.count(), names_[self_], nccl_remedy);
}

std::optional<std::string> Diagnosis::straggler() {
  if (self_ != 0 || window_ < kStragglerWindow) return std::nullopt;
  const auto share_of = [&](Seconds Condition::*total) {
    return [this, total](const Known& rank) {
      return (rank.latest.*total - rank.at_window_start.*total) / window_;
    };
  };
  const auto computing = share_of(&Condition::computing);
  const auto waiting = share_of(&Condition::waiting_for_ranks);
  const auto busiest = std::ranges::max_element(ranks_, {}, computing);
  const auto idlest = std::ranges::max_element(ranks_, {}, waiting);
  std::optional<std::string> warning;
  if (!busiest->called_slow && computing(*busiest) >= kStragglerShare && waiting(*idlest) >= 0.5) {
    busiest->called_slow = true;
    const bool gpu = busiest->latest.gpu.has_value();
    warning = fmt::format(
        "{}{} is slow: it computes all the time, while {} waits {:.0f}% of the time; check its {}",
        gpu ? "the GPU of " : "", names_[busiest - ranks_.begin()], names_[idlest - ranks_.begin()],
        100 * std::min(waiting(*idlest), 1.0),
        gpu ? "clocks, temperature and other programs with nvidia-smi"
            : "load, CPU binding and clocks with tandem doctor");
  }
  for (Known& rank : ranks_) rank.at_window_start = rank.latest;
  window_ = {};
  return warning;
}

}  // namespace tandem
