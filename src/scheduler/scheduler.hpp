#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/groups.hpp"
#include "scheduler/id_pool.hpp"
#include "scheduler/page_pool.hpp"
#include "scheduler/snapshots.hpp"
#include "scheduler/speculator.hpp"
#include "scheduler/step.hpp"
#include "tandem/error.hpp"

namespace tandem {

struct Submission {
  RequestId id = 0;
  std::vector<int32_t> prompt;
  int32_t max_tokens = 0;  // at least 1; the end of the context also ends the answer
  std::vector<int32_t> stop_tokens;
  SamplingSettings sampling;
  std::vector<RankedToken> biases;
  int32_t min_tokens = 0;  // until then, stop tokens are never drawn
  std::string cache_salt;
  bool masked = false;  // whether each of its draws waits for a mask
  bool scores_prompt = false;
  uint64_t group = 0;  // as Request::group
};

enum class Ending { kStopToken, kLength, kNotFinite, kCancelled, kFailed };

/// A token, the end of a request, or both. Every request gets exactly one ending.
struct SequenceEvent {
  RequestId id = 0;
  std::optional<SampledToken> token;
  std::optional<Ending> ending;
  int32_t cached_tokens = 0;  // of the prompt, found in the prefix cache
  bool scored = false;        // the token is the prompt's own
  // Under Ending::kFailed.
  ErrorKind error_kind = ErrorKind::kInput;
  std::string error;
  double seconds_run = 0;  // since it left the queue
};

/// A sequence's logit rows that wait for masks: its next token's, and one after each draft.
struct MaskedRows {
  RequestId id;
  std::span<const int32_t> drafts;
};

struct SchedulerCounts {
  int32_t running = 0;
  int32_t waiting = 0;
  int64_t held_pages = 0;
  int64_t peak_pages = 0;  // of any one scheduler
  // Totals.
  uint64_t steps = 0;
  uint64_t prompt_tokens = 0;
  uint64_t cached_tokens = 0;
  uint64_t generated_tokens = 0;
  uint64_t preemptions = 0;
  uint64_t draft_tokens = 0;
  uint64_t accepted_tokens = 0;  // of those

  SchedulerCounts& operator+=(const SchedulerCounts& other);
};

/// Continuous batching over a paged cache. It has no threads, I/O or clock: a prompt, a prefix hit
/// and a recomputation differ only in how many of a sequence's tokens are not yet scheduled.
class Scheduler {
 public:
  explicit Scheduler(const SchedulerLimits& limits);

  /// For SequenceEvent::seconds_run alone.
  void set_time(Clock::time_point now) { now_ = now; }
  /// Refuses what can never fit.
  void submit(Submission submission);
  /// Nothing, if the request has already ended.
  std::optional<SequenceEvent> cancel(RequestId id);
  /// The next step, which may be planned before earlier ones are committed. Nothing, if no work
  /// can start before a commit or a submission. In a pipeline it holds one stage's share of the
  /// work, and no sequence whose last token is still on its way.
  std::optional<StepPlan> plan() { return plan(limits_.step_tokens); }
  /// The same, with at most `rows`.
  std::optional<StepPlan> plan(int32_t rows);
  /// About the rows that it could plan now, up to those of a whole step.
  int32_t demand() const;
  /// Takes the result of the oldest plan in flight.
  std::vector<SequenceEvent> commit(const StepResult& result);
  /// Of the newest plan, in its order. Earlier plans that sample its sequences must be committed.
  std::vector<MaskedRows> masked_rows() const;

  bool idle() const { return waiting_.empty() && running_.empty() && ended_.empty(); }
  const PagePool& pages() const { return pages_; }
  SchedulerCounts counts() const;

 private:
  using Queue = std::list<Sequence>;

  struct Flight {
    Queue::iterator sequence;
    int32_t logit_rows;  // that draw, after the `scored_rows`
    int32_t scored_rows;
    bool offered;  // whether drafts were made for it
    int32_t end;   // of its rows, unless it draws
    StateUse state;
    bool drafted = false;
    int32_t drafts = 0;
  };
  struct StepInFlight {
    std::vector<Flight> flights;
    int32_t rows = 0;
    DraftPolicy::Passes passes;
  };

  /// What one step may hold.
  struct Budget {
    int32_t tokens;
    int32_t decodes;
  };

  /// A step that is being planned.
  struct Filling {
    StepPlan plan;
    std::vector<Flight> flights;
    int32_t rows_left;
    int32_t skipped_left;
    bool starved = false;  // of pages, so that nothing more may start
    int32_t streams = 0;   // sequences that are decoding, in this step or in others
  };

  Budget next_budget(int32_t most) const;
  void give_way();
  int64_t pages_to_start(const Sequence& sequence) const;
  void add_decodes(Filling& step, int32_t most);
  void add_prompts(Filling& step);
  void add_shorter_prompts(Filling& step, const Sequence& first);
  bool add_rows(Filling& step, Queue::iterator sequence, int32_t most);
  bool needs_skipped(const Sequence& sequence) const;
  PagePool::Match cached_prefix(const Sequence& sequence, size_t* matched_pages = nullptr) const;
  bool admit(Queue::iterator sequence, Filling& step);
  void preempt(Queue::iterator sequence);
  void publish_pages(Sequence& sequence);
  bool make_room(Queue::iterator sequence, int32_t tokens);
  void schedule(Queue::iterator sequence, int32_t tokens, StepPlan& plan,
                std::vector<Flight>& flights);
  void speculate(StepPlan& plan, StepInFlight& step, int32_t most_rows);
  void land(const Flight& flight, std::span<const SampledToken> tokens,
            std::vector<SequenceEvent>& events);
  SequenceEvent accept(Queue::iterator sequence, const SampledToken& token, bool scored);
  void end(Queue& queue, Queue::iterator sequence);
  void release(Sequence& sequence);
  void release_ended();

  SchedulerLimits limits_;
  PagePool pages_;
  IdPool slots_;
  Snapshots snapshots_;
  Groups groups_;
  Queue waiting_;  // those pre-empted, and then by arrival
  Queue running_;  // oldest first
  Queue ended_;    // kept while a plan in flight uses their pages
  std::deque<StepInFlight> in_flight_;
  Speculator speculator_;
  int64_t next_step_ = 0;
  int64_t next_turn_ = 0;
  Clock::time_point now_;
  SchedulerCounts totals_;
};

}  // namespace tandem
