#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "base/poll.hpp"

namespace tandem {

struct Outgoing {
  int peer;
  std::span<const std::byte> bytes;
};

struct Incoming {
  int peer;
  std::span<std::byte> bytes;  // as long as the message; a buffer up to 32 KiB may be longer
};

/// How to wait for other ranks: see poll_until.
struct Patience {
  Seconds spin;
  Seconds deadline = Seconds::max();
};

/// Moves host bytes between ranks. The public headers know this class by name only.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Runs all transfers at once; messages between two ranks arrive in order. If nothing moves
  /// until the deadline, returns a peer that owes its part, and the transport is of no further use.
  [[nodiscard]] virtual std::optional<int> exchange(std::span<const Outgoing> sends,
                                                    std::span<const Incoming> receives,
                                                    const Patience& patience) = 0;
};

}  // namespace tandem
