#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/draft_policy.hpp"
#include "scheduler/page_pool.hpp"
#include "util/poll.hpp"

namespace tandem {

using RequestId = uint64_t;

/// Where a sequence's drafter stands. Pre-emption resets it.
struct DraftProgress {
  int32_t requested = 0;  // by its latest plan
  Drafts made{};          // by its latest committed one
  int32_t position = 0;   // a draft model's KV cache holds at least so many of its tokens
  int32_t marked_pages = 0;
};

/// Where a sequence's recurrent state stands, in tokens taken in.
struct StateProgress {
  int32_t committed = 0;        // by its latest committed plan
  int32_t at_least = 0;         // by its latest plan, however few drafts are accepted
  int32_t shared = 0;           // the tokens that other prompts are likely to begin with too
  std::optional<int32_t> from;  // the snapshot that its next plan starts from
  std::array<PagePool::Prefix, 2> latest{};  // its snapshots within the answer, the older first
};

/// A request, as the scheduler follows it. While drafts are in flight, its counts assume that all
/// will be accepted.
struct Sequence {
  RequestId id;
  std::vector<int32_t> tokens;  // the prompt and the committed output
  int32_t prompt_tokens;
  int32_t max_length;
  std::vector<int32_t> stop_tokens;
  SamplingSettings sampling;
  std::vector<RankedToken> biases;
  int32_t min_length;
  std::string cache_salt;
  bool masked;
  int32_t next_scored;  // the first of the prompt's tokens that no plan has scored yet
  uint64_t group;
  int64_t turn;      // lower ones start first
  int32_t uncached;  // tokens to read before its next output; an estimate until it is admitted

  Clock::time_point started;             // when it was first admitted
  std::optional<int32_t> cached_tokens;  // set when it first runs
  int32_t scheduled = 0;                 // positions computed, or in a plan in flight
  int32_t awaited = 0;                   // outputs that plans in flight will add
  int32_t unverified = 0;                // drafts in those plans
  int32_t plans_in_flight = 0;
  bool ended = false;
  bool giving_way = false;  // it is pre-empted once its plans in flight are committed
  int32_t slot = -1;
  std::vector<int32_t> pages;
  int32_t sent_pages = 0;                  // that plans have carried to the workers
  std::vector<PagePool::Prefix> prefixes;  // that each of its published pages ends
  StateProgress state;
  DraftProgress drafter;
  Acceptance acceptance{/*window=*/24, /*prior_weight=*/8};

  int32_t length() const { return static_cast<int32_t>(tokens.size()) + awaited; }
  int32_t unscheduled() const { return length() < max_length ? length() - scheduled : 0; }
  bool decoding() const { return length() > prompt_tokens && length() - scheduled <= 1; }
  bool prefilling() const { return !decoding() && !giving_way; }
  /// Whether it takes the drafts in flight to tell if its next token may be a stop token.
  bool may_reach_min_length() const {
    return length() - unverified < min_length && min_length <= length();
  }
  int32_t pages_short(int32_t more_tokens) const;
  /// Gives it the pages for `more_tokens`, which must be available, and adds them to `step`.
  void take_pages(PagePool& pool, int32_t more_tokens, SequenceStep& step);
  std::vector<RankedToken> next_biases() const;
};

}  // namespace tandem
