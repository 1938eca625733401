#include "scheduler/scheduler.hpp"

#include <algorithm>
#include <stdexcept>

#include "core/error.hpp"
#include "core/range.hpp"
#include "scheduler/step.hpp"

namespace tandem {

void SchedulerLimits::check_prompt(size_t tokens) const {
  if (tokens == 0) refuse("the prompt is empty; give at least one token");
  if (tokens >= static_cast<size_t>(context)) {
    refuse(
        "the prompt has {} tokens, and the context holds {} including the answer; shorten the "
        "prompt, or raise --max-model-len if the model and the memory allow",
        tokens, context);
  }
}

SchedulerCounts& SchedulerCounts::operator+=(const SchedulerCounts& other) {
  running += other.running;
  waiting += other.waiting;
  held_pages += other.held_pages;
  peak_pages = std::max(peak_pages, other.peak_pages);
  steps += other.steps;
  prompt_tokens += other.prompt_tokens;
  cached_tokens += other.cached_tokens;
  generated_tokens += other.generated_tokens;
  preemptions += other.preemptions;
  draft_tokens += other.draft_tokens;
  accepted_tokens += other.accepted_tokens;
  return *this;
}

Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits),
      pages_(limits.pages, limits.idle_pages),
      slots_(limits.sequences),
      snapshots_(limits),
      speculator_(limits) {
  if (limits.recurrent && limits.snapshots == 0) limits_.idle_pages = 0;
  if (ceil_div(limits.context, kPageTokens) > limits.pages) {
    throw std::logic_error("the pages must hold one whole context");
  }
}

void Scheduler::submit(Submission submission) {
  limits_.check_prompt(submission.prompt.size());
  const auto prompt_tokens = static_cast<int32_t>(submission.prompt.size());
  const int32_t max_tokens = std::min(submission.max_tokens, limits_.context - prompt_tokens);
  waiting_.push_back({.id = submission.id,
                      .tokens = std::move(submission.prompt),
                      .prompt_tokens = prompt_tokens,
                      .max_length = prompt_tokens + max_tokens,
                      .stop_tokens = std::move(submission.stop_tokens),
                      .sampling = submission.sampling,
                      .biases = std::move(submission.biases),
                      .min_length = prompt_tokens + std::min(submission.min_tokens, max_tokens),
                      .cache_salt = std::move(submission.cache_salt),
                      .masked = submission.masked,
                      .next_scored = submission.scores_prompt ? 1 : prompt_tokens,
                      .group = submission.group,
                      .turn = next_turn_++});
  Sequence& sequence = waiting_.back();
  sequence.uncached =
      prompt_tokens - kPageTokens * static_cast<int32_t>(cached_prefix(sequence).pages.size());
  groups_.arrived(sequence);
}

std::optional<SequenceEvent> Scheduler::cancel(RequestId id) {
  for (Queue* queue : {&running_, &waiting_}) {
    const auto sequence = std::ranges::find(*queue, id, &Sequence::id);
    if (sequence == queue->end()) continue;
    end(*queue, sequence);
    release_ended();
    return SequenceEvent{.id = id, .ending = Ending::kCancelled};
  }
  return std::nullopt;
}

SchedulerCounts Scheduler::counts() const {
  SchedulerCounts counts = totals_;
  counts.running = static_cast<int32_t>(running_.size());
  counts.waiting = static_cast<int32_t>(waiting_.size());
  counts.held_pages = limits_.pages - pages_.available();
  counts.peak_pages = pages_.peak();
  counts.steps = next_step_;
  return counts;
}

void Scheduler::schedule(Queue::iterator sequence, int32_t tokens, StepPlan& plan,
                         std::vector<Flight>& flights) {
  const int32_t end = sequence->scheduled + tokens;
  const int32_t drawn = end == sequence->length() ? 1 : 0;
  SequenceStep step{.slot = sequence->slot,
                    .start = sequence->scheduled,
                    .prompt_tokens = sequence->prompt_tokens,
                    .sampling = sequence->sampling,
                    .kept_pages = sequence->sent_pages,
                    .masked = sequence->masked && drawn > 0};
  for (int32_t& next = sequence->next_scored; next <= end && next < sequence->prompt_tokens;
       ++next) {
    step.targets.push_back(sequence->tokens[next]);
  }
  const auto scored = static_cast<int32_t>(step.targets.size());
  step.logit_rows = scored + drawn;
  sequence->take_pages(pages_, tokens, step);
  for (int32_t position = step.start; position < end; ++position) {
    const bool known = position < std::ssize(sequence->tokens);
    step.tokens.push_back(known ? sequence->tokens[position] : kLastOutput);
  }
  if (limits_.drafts.on() && sequence->awaited > 0) {
    step.anchor = Anchor::kNewest;
    step.start = 0;
  }
  if (step.draws()) step.biases = sequence->next_biases();
  sequence->scheduled = end;
  publish_pages(*sequence);
  sequence->awaited += drawn;
  ++sequence->plans_in_flight;
  if (limits_.recurrent) step.state = snapshots_.plan(*sequence);
  flights.push_back({sequence, drawn, scored, sequence->drafter.requested > 0, end, step.state});
  plan.sequences.push_back(std::move(step));
}

void Scheduler::speculate(StepPlan& plan, StepInFlight& step, int32_t most_rows) {
  std::vector<Speculator::Part> parts;
  for (size_t i = 0; i < step.flights.size(); ++i) {
    parts.push_back({*step.flights[i].sequence, plan.sequences[i]});
    step.rows += static_cast<int32_t>(plan.sequences[i].tokens.size());
  }
  step.passes = speculator_.plan(parts, step.rows, most_rows - step.rows, pages_);
  for (size_t i = 0; i < step.flights.size(); ++i) {
    Flight& flight = step.flights[i];
    flight.drafts = plan.sequences[i].drafts;
    flight.drafted = plan.sequences[i].next_drafts.count > 0;
    flight.logit_rows += flight.drafts;
    step.rows += flight.drafts;
  }
}

std::vector<SequenceEvent> Scheduler::commit(const StepResult& result) {
  if (in_flight_.empty() || result.step != next_step_ - std::ssize(in_flight_) ||
      result.tokens.size() != in_flight_.front().flights.size()) {
    throw std::logic_error("a step's result does not answer the oldest plan in flight");
  }
  const StepInFlight& step = in_flight_.front();
  std::vector<SequenceEvent> events;
  for (size_t i = 0; i < result.tokens.size(); ++i) {
    const Flight& flight = step.flights[i];
    land(flight, result.tokens[i], events);
    if (!limits_.drafts.on() || flight.logit_rows == 0) continue;
    speculator_.land(*flight.sequence, std::span(result.tokens[i]).subspan(flight.scored_rows),
                     result.drafts.at(i), flight.offered, flight.drafted, pages_);
  }
  if (limits_.drafts.on()) speculator_.measure(result, step.rows, step.passes);
  in_flight_.pop_front();
  release_ended();
  return events;
}

std::vector<MaskedRows> Scheduler::masked_rows() const {
  std::vector<MaskedRows> rows;
  for (const Flight& flight : in_flight_.back().flights) {
    const Sequence& sequence = *flight.sequence;
    if (!sequence.masked || flight.logit_rows == 0) continue;
    rows.push_back({sequence.id, std::span(sequence.drafter.made.ids).first(flight.drafts)});
  }
  return rows;
}

void Scheduler::land(const Flight& flight, std::span<const SampledToken> tokens,
                     std::vector<SequenceEvent>& events) {
  Sequence& sequence = *flight.sequence;
  if (limits_.recurrent) {
    publish_pages(sequence);
    snapshots_.land(
        sequence, flight.state,
        flight.logit_rows > 0 ? static_cast<int32_t>(sequence.tokens.size()) : flight.end);
  }
  for (const SampledToken& token : tokens.first(flight.scored_rows)) {
    if (!sequence.ended) events.push_back(accept(flight.sequence, token, /*scored=*/true));
  }
  tokens = tokens.subspan(flight.scored_rows);
  const int32_t wrong = flight.logit_rows - static_cast<int32_t>(tokens.size());
  --sequence.plans_in_flight;
  sequence.awaited -= flight.logit_rows;
  sequence.unverified -= flight.drafts;
  sequence.scheduled -= wrong;
  if (sequence.ended) return;
  totals_.draft_tokens += flight.drafts;
  for (size_t i = 0; i < tokens.size() && !sequence.ended; ++i) {
    events.push_back(accept(flight.sequence, tokens[i], /*scored=*/false));
    if (i + 1 < tokens.size()) ++totals_.accepted_tokens;
  }
}

SequenceEvent Scheduler::accept(Queue::iterator sequence, const SampledToken& token, bool scored) {
  SequenceEvent event{.id = sequence->id,
                      .cached_tokens = *sequence->cached_tokens,
                      .scored = scored,
                      .seconds_run = Seconds(now_ - sequence->started).count()};
  if (token.finite == 0) {
    event.ending = Ending::kNotFinite;
  } else if (scored) {
    event.token = token;
  } else {
    event.token = token;
    sequence->tokens.push_back(token.id);
    ++totals_.generated_tokens;
    if (std::ranges::count(sequence->stop_tokens, token.id) > 0) {
      event.ending = Ending::kStopToken;
    } else if (std::ssize(sequence->tokens) == sequence->max_length) {
      event.ending = Ending::kLength;
    }
  }
  if (event.ending) end(running_, sequence);
  return event;
}

void Scheduler::end(Queue& queue, Queue::iterator sequence) {
  sequence->ended = true;
  if (&queue == &running_) groups_.stopped_running(*sequence);
  groups_.ended(*sequence);
  ended_.splice(ended_.end(), queue, sequence);
}

/// Plans run in order, so a page can be shared as soon as the step that fills it is planned.
void Scheduler::publish_pages(Sequence& sequence) {
  if (limits_.idle_pages == 0) return;
  const int64_t filled = std::min<int64_t>(sequence.scheduled, std::ssize(sequence.tokens));
  std::vector<PagePool::Prefix>& prefixes = sequence.prefixes;
  for (int64_t page = std::ssize(prefixes); page < filled / kPageTokens; ++page) {
    const auto tokens = std::span(sequence.tokens).subspan(kPageTokens * page);
    prefixes.push_back(pages_.publish(sequence.pages[page], sequence.cache_salt,
                                      PagePool::last_of(prefixes), tokens.first<kPageTokens>()));
  }
}

void Scheduler::release(Sequence& sequence) {
  publish_pages(sequence);
  // Last page first, so that the cache forgets the end of a prefix before its beginning.
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) {
    pages_.release(sequence.pages.back());
  }
  if (sequence.slot >= 0) slots_.give_back(sequence.slot);
  sequence.slot = -1;
  sequence.scheduled = 0;
  sequence.sent_pages = 0;
  sequence.prefixes.clear();
}

void Scheduler::release_ended() {
  for (Sequence& sequence : ended_) {
    if (sequence.plans_in_flight == 0) release(sequence);
  }
  ended_.remove_if([](const Sequence& sequence) { return sequence.plans_in_flight == 0; });
}

}  // namespace tandem
