#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "health/progress.hpp"
#include "util/poll.hpp"

namespace tandem {

class HealthMonitor;

struct Outgoing {
  int peer;
  std::span<const std::byte> bytes;
};

struct Incoming {
  int peer;
  std::span<std::byte> bytes;  // as long as the message; a buffer up to 32 KiB may be longer
};

/// Stands for transfers that are under way.
using Ticket = uint64_t;

/// How to wait for other ranks: see poll_until.
struct Patience {
  Seconds spin;
  Seconds deadline = Seconds::max();
  const std::atomic<bool>* given_up = nullptr;  // ends the wait at once
  Awaited::Kind kind = Awaited::Kind::kRank;
  ProgressTracker* tracker = nullptr;  // Control sets it

  /// False if the wait ended before `ready` returned true.
  bool wait_for(int peer, const auto& ready) const {
    const auto waiting = tracker->waiting({kind, peer});
    bool done = false;
    const auto over = [&] {
      tracker->polled();
      done = ready();
      return done || (given_up != nullptr && *given_up);
    };
    poll_until(over, spin, deadline);
    return done;
  }
};

/// Messages between two ranks on one channel arrive in order.
enum class Channel { kCommands, kResults, kReports, kStats, kTimes, kHealth };
inline constexpr int kChannels = 6;
inline constexpr int kAnyRank = -1;

struct RankMessage {
  int from;
  std::string bytes;
};

/// Moves host bytes between ranks. The public headers know this class by name only.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// Its name and version.
  virtual std::string library() const = 0;

  /// Starts all transfers at once, whose bytes are in use until `finish`. Messages between two
  /// ranks meet their receives in the order in which each were started.
  [[nodiscard]] virtual Ticket begin(std::span<const Outgoing> sends,
                                     std::span<const Incoming> receives) = 0;
  /// Whether `finish` has nothing to wait for, or that cannot be told.
  virtual bool complete(Ticket /*ticket*/) { return true; }
  /// If nothing moves until the deadline, returns a peer that owes its part, and the transport is
  /// of no further use.
  [[nodiscard]] virtual std::optional<int> finish(Ticket ticket, const Patience& patience) = 0;

  // These never wait, and any thread may call them at any time.

  /// `peer` may be this rank.
  virtual void post(int peer, Channel channel, std::string bytes) = 0;
  virtual std::optional<RankMessage> poll(Channel channel, int from) = 0;
  /// Whether all that was posted is on its way, with no more help from this rank.
  virtual bool flushed(Channel channel) = 0;
  /// Ranks whose processes are known to have died. Where that cannot be known, they fall silent.
  virtual std::vector<int> dead_ranks() { return {}; }

  /// Set by a program that already watches these ranks. An engine then starts no monitor.
  HealthMonitor* monitor = nullptr;
};

}  // namespace tandem
