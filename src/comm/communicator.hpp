#pragma once

#include <cstddef>
#include <span>

#include "core/int8_wire.hpp"
#include "core/tensor_view.hpp"
#include "util/poll.hpp"

namespace tandem {

/// The time that the calling thread has spent inside collectives.
struct CollectiveTimes {
  Seconds network{};
  Seconds waiting{};  // for a member that arrived later
};

enum class CommunicatorUse {
  kCollectives,
  kInt8Collectives,  // whose all-reduces travel as Int8Groups
  kPipeline,         // whose members also send, each to the next
};

/// What `use_scratch` takes, for all-reduces of up to [rows, cols] among `members` GPUs: room for
/// two terms in 16 bits or three in 8, in each of two micro-batches.
constexpr size_t exchange_bytes(int64_t rows, int64_t cols, int members) {
  constexpr int64_t kAlignment = 256;
  const int64_t groups = ceil_div(rows, 2) * Int8Group::in_row(cols) + members;
  return 2 * round_up(groups * Int8Group::kValues * 4 + kAlignment, kAlignment);
}

/// Whether more than two GPUs send an all-reduce as int8. Their ring has a hop for each member,
/// which pays only where bytes, and not latency, are the limit.
constexpr bool rings_in_int8(int members, double values) { return values >= 16384.0 * members; }

/// Collectives over device memory, ordered with the backend's ops. Every member makes the same
/// calls in the same order, and all receive the same bits.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// The type of the views that `all_reduce` takes.
  virtual DType reduce_type() const = 0;
  /// Replaces a dense view with its sum over all members.
  virtual void all_reduce(TensorView partial) = 0;
  /// Lends a GPU's group the memory that `begin_reduce` and `finish_reduce` need.
  virtual void use_scratch(std::span<std::byte> /*device*/) {}
  /// May start what `finish_reduce` of the same view then finishes, so that it travels during other
  /// work. Two can be open, and are finished in order.
  virtual void begin_reduce(TensorView /*partial*/) {}
  /// As `all_reduce`, but may leave the last addition to the norm that follows.
  virtual Addends finish_reduce(TensorView partial) {
    all_reduce(partial);
    return partial;
  }
  /// `all` [members, bytes] receives each member's `mine`, in rank order. The two do not overlap,
  /// and `bytes` is a multiple of 4.
  virtual void all_gather(const void* mine, void* all, size_t bytes) = 0;
  /// `shares` are consecutive rows of a dense view of `reduce_type`, some for each member. This
  /// gives a member's own their sum over all members, and may change the others.
  virtual void reduce_scatter(TensorView partial, std::span<const Range> shares) = 0;
  /// This gives every member each one's own. They may be rounded as an all-reduce's terms are.
  virtual void all_gather_rows(TensorView rows, std::span<const Range> shares) = 0;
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
