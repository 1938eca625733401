#include "scheduler/snapshots.hpp"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

constexpr int32_t kAnswerInterval = 2 * kPageTokens;
constexpr int32_t kPromptInterval = 1024;

int32_t round_down(int32_t position, int32_t unit) { return position / unit * unit; }

/// The next turn parts from a prompt a few tokens before its end if the template drops reasoning.
int32_t near_prompt_end(const Sequence& sequence) {
  return round_down(sequence.prompt_tokens - kPageTokens, kPageTokens);
}

}  // namespace

size_t Snapshots::usable_pages(std::span<const PagePool::Prefix> prefixes) const {
  size_t pages = prefixes.size();
  while (pages > 0 && !index_.contains(prefixes[pages - 1])) --pages;
  return pages;
}

void Snapshots::start(Sequence& sequence, size_t matched) {
  StateProgress& state = sequence.state;
  state = {.committed = sequence.scheduled, .at_least = sequence.scheduled, .latest = state.latest};
  if (matched > sequence.pages.size()) {
    state.shared = static_cast<int32_t>(matched) * kPageTokens;
  } else if (const auto stop = std::ranges::find_first_of(sequence.tokens, sequence.stop_tokens);
             stop != sequence.tokens.end()) {  // which ends a system prompt
    state.shared = round_down(static_cast<int32_t>(stop - sequence.tokens.begin()), kPageTokens);
  }
  if (sequence.prefixes.empty()) return;
  const auto kept = index_.at(sequence.prefixes.back());
  order_.splice(order_.end(), order_, kept);
  ++kept->readers;
  state.from = kept->state;
}

StateUse Snapshots::plan(Sequence& sequence) {
  StateProgress& state = sequence.state;
  StateUse use{sequence.slot, std::exchange(state.from, std::nullopt).value_or(sequence.slot)};
  // Behind unverified drafts, two steps may each be asked for a position that only one will pass.
  const int32_t end = sequence.scheduled;
  const int32_t before = std::exchange(state.at_least, end - sequence.unverified);
  const int32_t in_answer = round_down(end, kAnswerInterval);
  const int32_t regular =
      sequence.unscheduled() <= 1 && in_answer > near_prompt_end(sequence) + kPageTokens
          ? in_answer
          : round_down(end, kPromptInterval);
  int count = 0;
  for (const int32_t position : {near_prompt_end(sequence), state.shared, regular}) {
    if (position <= before || position > end || count == kSnapshotsInStep ||
        position == use.snapshots[0].position)
      continue;
    if (const std::optional<int32_t> free = take()) use.snapshots[count++] = {*free, position};
  }
  return use;
}

void Snapshots::land(Sequence& sequence, const StateUse& use, int32_t committed) {
  if (use.from != use.own) --std::ranges::find(order_, use.from, &Kept::state)->readers;
  const int32_t before = std::exchange(sequence.state.committed, committed);
  for (const Snapshot& snapshot : use.snapshots) {
    if (snapshot.position == 0) continue;
    if (!sequence.ended && before < snapshot.position && snapshot.position <= committed) {
      keep(sequence, snapshot);
    } else {
      free_.give_back(snapshot.state - first_);
    }
  }
}

std::optional<int32_t> Snapshots::take() {
  if (free_.available() == 0) {
    const auto unread = std::ranges::find(order_, 0, &Kept::readers);
    if (unread == order_.end()) return std::nullopt;
    drop(unread);
  }
  return first_ + free_.take();
}

void Snapshots::keep(Sequence& sequence, Snapshot snapshot) {
  const PagePool::Prefix prefix = sequence.prefixes.at(snapshot.position / kPageTokens - 1);
  if (index_.contains(prefix)) return free_.give_back(snapshot.state - first_);
  const bool likely =
      snapshot.position == near_prompt_end(sequence) || snapshot.position == sequence.state.shared;
  const bool in_answer = !likely && snapshot.position > near_prompt_end(sequence);
  // A long prompt's regular ones only use room that nothing else wants.
  index_[prefix] =
      order_.insert(likely || in_answer ? order_.end() : order_.begin(), {prefix, snapshot.state});
  if (!in_answer) return;
  // Two stay, as the next turn may not repeat an answer's last tokens.
  auto& [older, newer] = sequence.state.latest;
  const auto passed = index_.find(std::exchange(older, std::exchange(newer, prefix)));
  if (passed != index_.end() && passed->second->readers == 0) drop(passed->second);
}

void Snapshots::drop(Order::iterator kept) {
  free_.give_back(kept->state - first_);
  index_.erase(kept->prefix);
  order_.erase(kept);
}

}  // namespace tandem
