#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "scheduler/sequence.hpp"

namespace tandem {

/// Shares the running places between requests, where one request may be a group of many sequences.
class Groups {
 public:
  using Queue = std::list<Sequence>;

  void arrived(const Sequence& sequence);
  /// Its group then goes behind all that arrived before `turn`.
  void admitted(const Sequence& sequence, int64_t turn);
  void stopped_running(const Sequence& sequence);
  void ended(const Sequence& sequence);

  /// The sequences of its group that are running.
  int32_t running_with(const Sequence& sequence) const;
  /// Of the request with the fewest running, and among those of the one that has waited longest.
  Queue::iterator next_in_turn(Queue& waiting) const;
  /// The waiting requests that have nothing running.
  int32_t count_unserved(const Queue& waiting) const;
  /// All but the oldest of each group, beginning with the youngest of the largest.
  std::vector<Queue::iterator> surplus(Queue& running) const;

  bool empty() const { return groups_.empty(); }

 private:
  struct Group {
    int32_t open = 0;
    int32_t running = 0;
    int64_t turn = 0;
  };

  std::unordered_map<uint64_t, Group> groups_;  // group 0 stands for none, and is not kept
};

}  // namespace tandem
