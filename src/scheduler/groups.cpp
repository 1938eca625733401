#include "scheduler/groups.hpp"

#include <algorithm>
#include <utility>

namespace tandem {

void Groups::arrived(const Sequence& sequence) {
  if (sequence.group != 0) ++groups_[sequence.group].open;
}

void Groups::admitted(const Sequence& sequence, int64_t turn) {
  if (sequence.group == 0) return;
  Group& group = groups_.at(sequence.group);
  ++group.running;
  group.turn = turn;
}

void Groups::stopped_running(const Sequence& sequence) {
  if (sequence.group != 0) --groups_.at(sequence.group).running;
}

void Groups::ended(const Sequence& sequence) {
  if (sequence.group != 0 && --groups_.at(sequence.group).open == 0) groups_.erase(sequence.group);
}

int32_t Groups::running_with(const Sequence& sequence) const {
  return sequence.group == 0 ? 0 : groups_.at(sequence.group).running;
}

Groups::Queue::iterator Groups::next_in_turn(Queue& waiting) const {
  if (groups_.empty()) return waiting.begin();
  return std::ranges::min_element(waiting, {}, [&](const Sequence& sequence) {
    const Group group = sequence.group == 0 ? Group() : groups_.at(sequence.group);
    return std::pair(group.running, std::max(group.turn, sequence.turn));
  });
}

int32_t Groups::count_unserved(const Queue& waiting) const {
  const auto idle = [](const auto& entry) { return entry.second.running == 0; };
  return static_cast<int32_t>(std::ranges::count(waiting, 0U, &Sequence::group) +
                              std::ranges::count_if(groups_, idle));
}

std::vector<Groups::Queue::iterator> Groups::surplus(Queue& running) const {
  std::unordered_map<uint64_t, int32_t> older;
  std::vector<std::pair<int32_t, Queue::iterator>> ranked;
  for (auto sequence = running.begin(); sequence != running.end(); ++sequence) {
    const int32_t place = sequence->group == 0 ? 0 : older[sequence->group]++;
    if (place > 0) ranked.emplace_back(place, sequence);
  }
  std::ranges::stable_sort(ranked, std::greater(), [](const auto& entry) { return entry.first; });
  std::vector<Queue::iterator> chosen;
  chosen.reserve(ranked.size());
  for (const auto& [place, sequence] : ranked) chosen.push_back(sequence);
  return chosen;
}

}  // namespace tandem
