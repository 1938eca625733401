#pragma once

#include <cstddef>

#include "core/tensor_view.hpp"
#include "util/poll.hpp"

namespace tandem {

/// The time that the calling thread has spent inside collectives.
struct CollectiveTimes {
  Seconds network{};
  Seconds waiting{};  // for a member that arrived later
};

/// The members of a pipeline also send, each to the next.
enum class CommunicatorUse { kCollectives, kPipeline };

/// Collectives over device memory, ordered with the backend's ops. Every member makes the same
/// calls in the same order, and all receive the same bits.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// The type of the views that `all_reduce` takes.
  virtual DType reduce_type() const = 0;
  /// Replaces a dense view with its sum over all members.
  virtual void all_reduce(TensorView partial) = 0;
  /// May start what `all_reduce` of the same view then finishes. Two can be open, and are finished
  /// in order.
  virtual void begin_reduce(TensorView /*partial*/) {}
  /// `all` [members, bytes] receives each member's `mine`, in rank order. The two do not overlap,
  /// and `bytes` is a multiple of 4.
  virtual void all_gather(const void* mine, void* all, size_t bytes) = 0;
  /// Between two members only, and outside a graph. A send may wait for its receive.
  virtual void send(const void* data, size_t bytes, int member) = 0;
  virtual void receive(void* data, size_t bytes, int member) = 0;
  /// Totals, up to the latest `all_gather`. Zero on a device, whose Timeline has them.
  virtual CollectiveTimes times() const { return {}; }
  /// Brings `times` up to date, in a step that has no `all_gather`.
  virtual void settle_times() {}
  /// Throws if an enqueued collective has failed. Polled while waiting for the device.
  virtual void check() {}
  /// After a fault: makes the destructor return even if other members never answer.
  virtual void abandon() {}
};

}  // namespace tandem
