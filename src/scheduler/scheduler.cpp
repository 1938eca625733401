#include "scheduler/scheduler.hpp"

#include <algorithm>
#include <stdexcept>

#include "base/range.hpp"

namespace tandem {

int32_t Scheduler::Sequence::pages_short(int32_t more_tokens) const {
  return static_cast<int32_t>(ceil_div(scheduled + more_tokens, kPageTokens) - std::ssize(pages));
}

Scheduler::Scheduler(const SchedulerLimits& limits)
    : limits_(limits), pages_(limits.pages), slots_(limits.sequences) {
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
                      .sampling = submission.sampling});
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

std::optional<StepPlan> Scheduler::plan() {
  StepPlan plan;
  std::vector<Flight> flights;
  int32_t budget = limits_.step_tokens;
  bool starved = false;
  // A prompt still being read is the youngest, so it gets what the decodes leave of the budget.
  for (auto sequence = running_.begin(); sequence != running_.end() && !starved; ++sequence) {
    const int32_t tokens = std::min(sequence->unscheduled(), budget);
    if (tokens == 0) continue;
    starved = !make_room(sequence, tokens);
    if (!starved) schedule(sequence, tokens, plan, flights);
    budget -= tokens;
  }
  while (!starved && budget > 0 && !waiting_.empty() && slots_.available() > 0) {
    const auto sequence = waiting_.begin();
    // Starting a prompt that cannot be finished would only get it pre-empted.
    if (sequence->pages_short(sequence->unscheduled()) > pages_.available()) break;
    running_.splice(running_.end(), waiting_, sequence);
    sequence->slot = slots_.take();
    const int32_t tokens = std::min(sequence->unscheduled(), budget);
    schedule(sequence, tokens, plan, flights);
    budget -= tokens;
  }
  if (flights.empty()) return std::nullopt;
  plan.step = next_step_++;
  in_flight_.push_back(std::move(flights));
  return plan;
}

/// Pre-empts younger sequences, to be recomputed later, until `sequence` has pages for `tokens`.
bool Scheduler::make_room(Queue::iterator sequence, int32_t tokens) {
  while (sequence->pages_short(tokens) > pages_.available()) {
    const auto youngest = std::prev(running_.end());
    if (youngest == sequence || youngest->plans_in_flight > 0 || !ended_.empty()) return false;
    release(*youngest);
    waiting_.splice(waiting_.begin(), running_, youngest);
  }
  return true;
}

void Scheduler::schedule(Queue::iterator sequence, int32_t tokens, StepPlan& plan,
                         std::vector<Flight>& flights) {
  while (sequence->pages_short(tokens) > 0) sequence->pages.push_back(pages_.take());
  const int32_t end = sequence->scheduled + tokens;
  SequenceStep step{.slot = sequence->slot,
                    .start = sequence->scheduled,
                    .prompt_tokens = sequence->prompt_tokens,
                    .logit_rows = end == sequence->length() ? 1 : 0,
                    .sampling = sequence->sampling,
                    .pages = sequence->pages};
  for (int32_t position = step.start; position < end; ++position) {
    const bool known = position < std::ssize(sequence->tokens);
    step.tokens.push_back(known ? sequence->tokens[position] : kLastOutput);
  }
  sequence->scheduled = end;
  sequence->awaited += step.logit_rows;
  ++sequence->plans_in_flight;
  flights.push_back({sequence, step.logit_rows});
  plan.sequences.push_back(std::move(step));
}

std::vector<SequenceEvent> Scheduler::commit(const StepResult& result) {
  if (in_flight_.empty() || result.step != next_step_ - std::ssize(in_flight_) ||
      result.tokens.size() != in_flight_.front().size()) {
    throw std::logic_error("a step's result does not answer the oldest plan in flight");
  }
  std::vector<SequenceEvent> events;
  for (size_t i = 0; i < result.tokens.size(); ++i) {
    const Flight& flight = in_flight_.front()[i];
    --flight.sequence->plans_in_flight;
    flight.sequence->awaited -= flight.logit_rows;
    for (const SampledToken& token : result.tokens[i]) {
      if (!flight.sequence->ended) events.push_back(accept(flight.sequence, token));
    }
  }
  in_flight_.pop_front();
  release_ended();
  return events;
}

SequenceEvent Scheduler::accept(Queue::iterator sequence, const SampledToken& token) {
  SequenceEvent event{.id = sequence->id};
  if (token.finite == 0) {
    event.ending = Ending::kNotFinite;
  } else {
    event.token = token;
    sequence->tokens.push_back(token.id);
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
  ended_.splice(ended_.end(), queue, sequence);
}

void Scheduler::release(Sequence& sequence) {
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) {
    pages_.give_back(sequence.pages.back());
  }
  if (sequence.slot >= 0) slots_.give_back(sequence.slot);
  sequence.slot = -1;
  sequence.scheduled = 0;
}

void Scheduler::release_ended() {
  for (Sequence& sequence : ended_) {
    if (sequence.plans_in_flight == 0) release(sequence);
  }
  ended_.remove_if([](const Sequence& sequence) { return sequence.plans_in_flight == 0; });
}

}  // namespace tandem
