#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <vector>

#include "scheduler/id_pool.hpp"
#include "scheduler/step.hpp"

namespace tandem {

using RequestId = uint64_t;

struct Submission {
  RequestId id = 0;
  std::vector<int32_t> prompt;
  int32_t max_tokens = 0;  // at least 1; the end of the context also ends the answer
  std::vector<int32_t> stop_tokens;
  SamplingSettings sampling;
};

enum class Ending { kStopToken, kLength, kNotFinite, kCancelled };

/// A token, the end of a request, or both. Every request gets exactly one ending.
struct SequenceEvent {
  RequestId id = 0;
  std::optional<SampledToken> token;
  std::optional<Ending> ending;
};

/// Continuous batching over a paged cache, first come first served. It has no threads, I/O or
/// clock, and no phases: a prompt, a decode and a recomputation differ only in how many of a
/// sequence's tokens are not yet scheduled.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  /// Refuses what can never fit.
  void submit(Submission submission);
  /// Nothing, if the request has already ended.
  std::optional<SequenceEvent> cancel(RequestId id);
  /// The next step, which may be planned before earlier ones are committed. Nothing, if no work
  /// can start before a commit or a submission.
  std::optional<StepPlan> plan();
  /// Takes the result of the oldest plan in flight.
  std::vector<SequenceEvent> commit(const StepResult& result);

  bool idle() const { return waiting_.empty() && running_.empty() && ended_.empty(); }
  const IdPool& pages() const { return pages_; }

 private:
  struct Sequence {
    RequestId id;
    std::vector<int32_t> tokens;  // the prompt and the committed output
    int32_t prompt_tokens;
    int32_t max_length;
    std::vector<int32_t> stop_tokens;
    SamplingSettings sampling;

    int32_t scheduled = 0;  // positions computed, or in a plan in flight
    int32_t awaited = 0;    // outputs that plans in flight will add
    int32_t plans_in_flight = 0;
    bool ended = false;
    int32_t slot = -1;
    std::vector<int32_t> pages;

    int32_t length() const { return static_cast<int32_t>(tokens.size()) + awaited; }
    int32_t unscheduled() const { return length() < max_length ? length() - scheduled : 0; }
    int32_t pages_short(int32_t more_tokens) const;
  };
  using Queue = std::list<Sequence>;

  struct Flight {
    Queue::iterator sequence;
    int32_t logit_rows;
  };

  bool make_room(Queue::iterator sequence, int32_t tokens);
  void schedule(Queue::iterator sequence, int32_t tokens, StepPlan& plan,
                std::vector<Flight>& flights);
  SequenceEvent accept(Queue::iterator sequence, const SampledToken& token);
  void end(Queue& queue, Queue::iterator sequence);
  void release(Sequence& sequence);
  void release_ended();

  SchedulerLimits limits_;
  IdPool pages_;
  IdPool slots_;
  Queue waiting_;  // next to run first
  Queue running_;  // oldest first
  Queue ended_;    // kept while a plan in flight uses their pages
  std::deque<std::vector<Flight>> in_flight_;
  int64_t next_step_ = 0;
};

}  // namespace tandem
