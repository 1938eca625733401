#pragma once

#include <list>
#include <map>
#include <span>

#include "scheduler/sequence.hpp"

namespace tandem {

/// The scheduler's part of recurrent state. A prefix hit needs the state at just that position, so
/// this has steps copy it wherever a later prompt is likely to part from the sequence, and keeps
/// the most recently used copies.
class Snapshots {
 public:
  explicit Snapshots(const SchedulerLimits& limits)
      : first_(limits.sequences), free_(limits.idle_pages > 0 ? limits.snapshots : 0) {}

  /// How many of the pages that end these prefixes a sequence can start after.
  size_t usable_pages(std::span<const PagePool::Prefix> prefixes) const;
  /// For a sequence that has just been given its usable pages, of the `matched` that were cached.
  void start(Sequence& sequence, size_t matched);
  /// For the step that has just been scheduled, before it is given drafts.
  StateUse plan(Sequence& sequence);
  /// After that step, which brought the state to `committed` tokens. Their pages are published.
  void land(Sequence& sequence, const StateUse& use, int32_t committed);

 private:
  struct Kept {
    PagePool::Prefix prefix;
    int32_t state;
    int32_t readers = 0;  // among the plans in flight
  };
  using Order = std::list<Kept>;

  std::optional<int32_t> take();
  void keep(Sequence& sequence, Snapshot snapshot);
  void drop(Order::iterator kept);

  int32_t first_;  // of the states that are not a slot's
  IdPool free_;
  Order order_;  // the first to be dropped first
  std::map<PagePool::Prefix, Order::iterator> index_;
};

}  // namespace tandem
