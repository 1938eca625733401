// The Scheduler's choice of the sequences in a step, and of their rows.

#include <algorithm>
#include <utility>

#include "core/range.hpp"
#include "scheduler/scheduler.hpp"

namespace tandem {

int32_t Scheduler::demand() const {
  int64_t rows = 0;
  for (const Sequence& sequence : running_) rows += sequence.unscheduled();
  auto next = waiting_.begin();
  for (int64_t free = slots_.available(); free > 0 && next != waiting_.end(); --free) {
    rows += next++->length();
  }
  return static_cast<int32_t>(std::min<int64_t>(rows, limits_.step_tokens));
}

Scheduler::Budget Scheduler::next_budget(int32_t most) const {
  if (limits_.stages == 1) return {most, most};
  int64_t decodes = 0;
  int64_t prompt_tokens = 0;
  for (const Sequence& sequence : running_) {
    decodes += sequence.decoding();
    prompt_tokens += sequence.decoding() ? 0 : sequence.unscheduled();
  }
  const int64_t enough = kChunksPerStage * limits_.stages * most;
  for (auto next = waiting_.begin(); next != waiting_.end() && prompt_tokens < enough; ++next) {
    prompt_tokens += next->length();
  }
  decodes = ceil_div(decodes, limits_.stages);
  const int64_t chunk = prompt_chunk(prompt_tokens, limits_.stages, limits_.least_chunk);
  return {static_cast<int32_t>(std::min<int64_t>(decodes + chunk, most)),
          static_cast<int32_t>(decodes)};
}

std::optional<StepPlan> Scheduler::plan(int32_t rows) {
  give_way();
  const Budget budget = next_budget(rows);
  Filling step{.rows_left = budget.tokens, .skipped_left = limits_.context};
  add_decodes(step, budget.decodes);
  add_prompts(step);
  if (step.flights.empty()) return std::nullopt;
  step.plan.step = next_step_++;
  in_flight_.push_back({std::move(step.flights)});
  if (limits_.drafts.on()) speculate(step.plan, in_flight_.back(), rows);
  return std::move(step.plan);
}

/// Requests with several sequences running give some up for those that have none.
void Scheduler::give_way() {
  for (Sequence& sequence : running_) sequence.giving_way = false;
  const int32_t unserved = groups_.empty() ? 0 : groups_.count_unserved(waiting_);
  if (unserved == 0) return;
  // A step has rows for only so many decodes.
  const int64_t places = std::min(limits_.sequences, limits_.step_tokens) - std::ssize(running_);
  int64_t wanted_places = unserved - std::max<int64_t>(places, 0);
  int64_t wanted_pages = pages_to_start(*groups_.next_in_turn(waiting_));
  for (const Queue::iterator sequence : groups_.surplus(running_)) {
    if (wanted_places-- <= 0 && wanted_pages <= pages_.available()) return;
    wanted_pages -= sequence->pages_short(sequence->unscheduled());
    if (sequence->plans_in_flight == 0) {
      preempt(sequence);
      continue;
    }
    sequence->giving_way = true;
    // The prompt's pages may be shared, and so stay in use.
    wanted_pages -=
        std::max<int64_t>(std::ssize(sequence->pages) - sequence->prompt_tokens / kPageTokens, 0);
  }
}

/// With those that the running sequences will take first.
int64_t Scheduler::pages_to_start(const Sequence& sequence) const {
  const PagePool::Match match = cached_prefix(sequence);
  int64_t pages = sequence.pages_short(sequence.length()) - std::ssize(match.pages) + match.unheld;
  for (const Sequence& other : running_) pages += other.pages_short(other.unscheduled());
  return pages;
}

void Scheduler::add_decodes(Filling& step, int32_t most) {
  for (auto sequence = running_.begin(); sequence != running_.end() && !step.starved; ++sequence) {
    if (!sequence->decoding()) continue;
    ++step.streams;
    // Only the last stage has a token that is still on its way, and the first needs it.
    const bool awaits = limits_.stages > 1 && sequence->awaited > 0;
    if (awaits || sequence->giving_way || sequence->may_reach_min_length()) continue;
    if (most > 0 && add_rows(step, sequence, 1)) --most;
  }
}

/// Prompts are read in turn, so that each finds the earlier ones in the prefix cache.
void Scheduler::add_prompts(Filling& step) {
  while (step.rows_left > 0) {
    auto first = std::ranges::find_if(running_, &Sequence::prefilling);
    if (first == running_.end()) {
      if (waiting_.empty()) return;
      first = groups_.next_in_turn(waiting_);
      if (!admit(first, step)) return;
    }
    // A step's time is the pause between the tokens of every stream.
    const bool slows_streams = step.streams > 0 && first->uncached > limits_.step_tokens;
    const int32_t chunk =
        slows_streams ? std::max(limits_.step_tokens / 4, 4 * step.streams) : step.rows_left;
    const bool ends = first->unscheduled() <= std::min(chunk, step.rows_left);
    if (!ends) add_shorter_prompts(step, *first);
    if (!add_rows(step, first, chunk) || !ends) return;
  }
}

/// Far shorter prompts than the `first` pass it, the shortest ahead, in up to half of the rows.
void Scheduler::add_shorter_prompts(Filling& step, const Sequence& first) {
  const int32_t kept = step.rows_left - step.rows_left / 2;
  while (step.rows_left > kept) {
    int32_t longest = std::max(first.unscheduled() / 2, step.rows_left - kept);
    std::optional<Queue::iterator> shortest;
    const auto consider = [&](Queue::iterator sequence, int32_t tokens) {
      if (tokens > longest || &*sequence == &first) return;
      shortest = sequence;
      longest = tokens - 1;
    };
    for (auto sequence = running_.begin(); sequence != running_.end(); ++sequence) {
      if (sequence->prefilling()) consider(sequence, sequence->unscheduled());
    }
    const std::optional<Queue::iterator> running = shortest;
    for (auto sequence = waiting_.begin(); sequence != waiting_.end(); ++sequence) {
      if (groups_.running_with(*sequence) == 0) consider(sequence, sequence->uncached);
    }
    if (shortest && (*shortest)->slot < 0 && !admit(*shortest, step)) shortest = running;
    if (!shortest || !add_rows(step, *shortest, step.rows_left - kept)) return;
  }
}

/// False if it got none.
bool Scheduler::add_rows(Filling& step, Queue::iterator sequence, int32_t most) {
  const int32_t tokens = std::min({sequence->unscheduled(), most, step.rows_left});
  if (tokens == 0) return false;
  if (!make_room(sequence, tokens)) {
    step.starved = true;
    return false;
  }
  const bool begins = sequence->sent_pages == 0;
  schedule(sequence, tokens, step.plan, step.flights);
  step.rows_left -= tokens;
  if (SequenceStep& added = step.plan.sequences.back(); begins && needs_skipped(*sequence)) {
    added.skipped.assign(sequence->tokens.begin(), sequence->tokens.begin() + added.start);
  }
  return true;
}

bool Scheduler::needs_skipped(const Sequence& sequence) const {
  const Speculation source = limits_.drafts.source;
  return sequence.sampling.penalised() || source == Speculation::kNgram ||
         source == Speculation::kDraftModel;
}

/// `matched_pages` also counts those that a recurrent model has no snapshot for.
PagePool::Match Scheduler::cached_prefix(const Sequence& sequence, size_t* matched_pages) const {
  // Rows whose logits are needed are always computed: the last, and those that score the prompt.
  const bool scoring = sequence.next_scored < sequence.prompt_tokens;
  const int32_t reusable = (scoring ? sequence.next_scored : sequence.length()) - 1;
  PagePool::Match match =
      pages_.match(sequence.cache_salt, std::span(sequence.tokens).first(reusable));
  if (matched_pages != nullptr) *matched_pages = match.pages.size();
  if (!limits_.recurrent) return match;
  const size_t usable = snapshots_.usable_pages(match.prefixes) * kPageTokens;
  return pages_.match(sequence.cache_salt, std::span(sequence.tokens).first(usable));
}

/// Starts a waiting sequence from its longest cached prefix, if there is room for it. The step must
/// then give it rows.
bool Scheduler::admit(Queue::iterator sequence, Filling& step) {
  if (slots_.available() == 0) return false;
  size_t matched = 0;
  PagePool::Match match = cached_prefix(*sequence, &matched);
  const auto shared = static_cast<int32_t>(match.pages.size());
  const int32_t cached = shared * kPageTokens;
  // Starting a prompt that cannot be finished would only get it pre-empted.
  int32_t spare = pages_.available() - match.unheld;
  for (const Sequence& other : running_) {
    if (other.prefilling()) spare -= other.pages_short(other.unscheduled());
  }
  if (step.starved || sequence->pages_short(sequence->length()) - shared > spare) return false;
  if (needs_skipped(*sequence)) step.skipped_left -= cached;
  if (step.skipped_left < 0) return false;

  for (const int32_t page : match.pages) pages_.hold(page);
  running_.splice(running_.end(), waiting_, sequence);
  groups_.admitted(*sequence, next_turn_++);
  sequence->uncached = sequence->length() - cached;
  sequence->slot = slots_.take();
  sequence->pages = std::move(match.pages);
  sequence->prefixes = std::move(match.prefixes);
  sequence->scheduled = cached;
  if (limits_.recurrent) snapshots_.start(*sequence, matched);
  sequence->drafter = {.position = match.drafted * kPageTokens};
  if (!sequence->cached_tokens) {
    sequence->cached_tokens = cached;
    sequence->started = now_;
    totals_.prompt_tokens += sequence->prompt_tokens;
    totals_.cached_tokens += cached;
  }
  return true;
}

/// Pre-empts younger sequences, to be recomputed later, until `sequence` has pages for `tokens`.
bool Scheduler::make_room(Queue::iterator sequence, int32_t tokens) {
  while (sequence->pages_short(tokens) > pages_.available()) {
    const auto youngest = std::prev(running_.end());
    if (youngest == sequence || youngest->plans_in_flight > 0 || !ended_.empty()) return false;
    preempt(youngest);
  }
  return true;
}

void Scheduler::preempt(Queue::iterator sequence) {
  release(*sequence);
  groups_.stopped_running(*sequence);
  sequence->uncached = sequence->length();
  ++totals_.preemptions;
  waiting_.splice(waiting_.begin(), running_, sequence);
}

}  // namespace tandem
