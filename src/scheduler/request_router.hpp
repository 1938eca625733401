#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "scheduler/scheduler.hpp"

namespace tandem {

/// Chooses which of several schedulers serves a request: the one with the least work, counting
/// only the part of the prompt that it is unlikely to have cached.
class RequestRouter {
 public:
  /// `remembered_tokens` is about how many each scheduler's prefix cache keeps.
  RequestRouter(int targets, int64_t remembered_tokens);

  int assign(RequestId id, std::span<const int32_t> prompt);
  int target_of(RequestId id) const { return open_.at(id).target; }
  /// The request has had a token, so its prompt is no longer work.
  void started(RequestId id);
  void ended(RequestId id);

 private:
  struct Target {
    int64_t load = 0;
    // Hashes of prefixes. When `recent` is full it replaces `older`. A collision only misroutes.
    std::unordered_set<uint64_t> recent;
    std::unordered_set<uint64_t> older;

    bool knows(uint64_t prefix) const { return recent.contains(prefix) || older.contains(prefix); }
  };
  struct Open {
    int target;
    int64_t prompt_load;
  };

  std::vector<Target> targets_;
  size_t remembered_blocks_;
  std::unordered_map<RequestId, Open> open_;
};

}  // namespace tandem
