#pragma once

#include <gmock/gmock.h>

#include <functional>

#include "scheduler/scheduler.hpp"

namespace tandem::test {

using Tokens = std::vector<int32_t>;

inline uint32_t hash_of(const Tokens& context) {
  uint32_t hash = 1;
  for (const int32_t token : context) hash = hash * 31 + token + (hash >> 13);
  return hash;
}

/// A model whose next token depends on every token before it.
inline int32_t next_token(const Tokens& context) {
  return static_cast<int32_t>(hash_of(context) % 50);
}

/// Runs plans over paged caches of token ids, so that a wrong page gives a wrong answer.
class FakeWorker {
 public:
  /// In seconds.
  struct Costs {
    double step = 1;
    double row = 0;
    double drafter_share = 0.05;
  };

  explicit FakeWorker(const SchedulerLimits& limits)
      : source_(limits.drafts.source),
        cache_(size_t{kPageTokens} * limits.pages, -7),
        draft_cache_(cache_),
        slots_(limits.sequences),
        states_(limits.recurrent ? limits.sequences + limits.snapshots : 0) {}

  StepResult run(const StepPlan& plan) {
    StepResult result{.step = plan.step};
    int64_t rows = 0;
    int64_t draft_rows = 0;
    int32_t passes = 0;
    if (!states_.empty()) check_no_state_is_written_while_in_use(plan);
    for (const SequenceStep& step : plan.sequences) {
      Slot& slot = slots_.at(step.slot);
      result.tokens.push_back(verify(step, slot));
      const DraftRequest& request = step.next_drafts;
      if (source_ == Speculation::kDraftModel) read(request, slot);
      result.drafts.push_back(draft(request.count, slot));
      rows += std::ssize(step.tokens);
      draft_rows += request.rows + std::max(request.count - 1, 0);
      passes = std::max({passes, request.count, request.rows > 0 ? 1 : 0});
    }
    if (source_ != Speculation::kNgram) {
      result.drafting_seconds =
          costs.drafter_share * (passes * costs.step + draft_rows * costs.row);
    }
    result.seconds = costs.step + rows * costs.row + result.drafting_seconds;
    seconds += result.seconds;
    return result;
  }

  Costs costs;
  /// In percent, by a sequence's first token.
  std::function<uint32_t(int32_t)> acceptance = [](int32_t) { return 75; };
  double seconds = 0;  // in all

 private:
  struct Slot {
    Tokens pages;
    Tokens text;
    Tokens drafts;
  };

  /// A recurrent state: what it has taken in, and then the drafts in its log.
  struct State {
    Tokens tokens;
    int64_t committed = 0;
  };

  static int32_t& cell(Tokens& cache, const Slot& slot, int64_t at) {
    return cache.at(slot.pages.at(at / kPageTokens) * kPageTokens + at % kPageTokens);
  }

  std::vector<SampledToken> verify(const SequenceStep& step, Slot& slot) {
    slot.pages.resize(step.kept_pages, -7);
    slot.pages.insert(slot.pages.end(), step.pages.begin(), step.pages.end());
    const int64_t start =
        step.start + (step.anchor == Anchor::kNone ? 0 : std::ssize(slot.text) - 1);
    slot.text.insert(slot.text.end(), slot.drafts.begin(), slot.drafts.end());
    Tokens context;
    for (int64_t at = 0; at < start + std::ssize(step.tokens); ++at) {
      int32_t& cached = cell(cache_, slot, at);
      if (at >= start) cached = step.tokens[at - start];
      if (cached == kLastOutput) cached = slot.text.at(at);
      context.push_back(cached);
    }
    slot.text.assign(context.begin(), context.end() - step.drafts);
    if (!states_.empty()) advance_state(step.state, context, start, std::ssize(slot.text));
    std::vector<SampledToken> drawn;
    for (int32_t row = 0; row < step.logit_rows; ++row) {
      int32_t id = next_token(slot.text);
      // The ban is that of the first row, and shows in the answer if it does not suit a later one.
      if (std::ranges::count(step.biases, id, &RankedToken::id) > 0) ++id;
      slot.text.push_back(id);
      drawn.push_back({.id = id, .finite = 1});
      if (row < step.drafts && id != context[slot.text.size() - 1]) break;
    }
    return drawn;
  }

  static void check_no_state_is_written_while_in_use(const StepPlan& plan) {
    Tokens written;
    for (const SequenceStep& step : plan.sequences) {
      written.push_back(step.state.own);
      for (const Snapshot& snapshot : step.state.snapshots) {
        if (snapshot.position > 0) written.push_back(snapshot.state);
      }
    }
    for (const int32_t state : written) EXPECT_EQ(std::ranges::count(written, state), 1);
    for (const SequenceStep& step : plan.sequences) {
      EXPECT_EQ(std::ranges::count(written, step.state.from), step.state.from == step.state.own);
    }
  }

  void advance_state(const StateUse& use, const Tokens& context, int64_t start, int64_t end) {
    const State before = start == 0 ? State{} : states_.at(use.from);
    ASSERT_GE(start, before.committed);
    ASSERT_LE(start, std::ssize(before.tokens));
    ASSERT_TRUE(std::equal(context.begin(), context.begin() + start, before.tokens.begin()));
    states_.at(use.own) = {context, end};
    for (const auto [state, position] : use.snapshots) {
      if (position <= before.committed || position > end) continue;
      states_.at(state) = {{context.begin(), context.begin() + position}, position};
    }
  }

  void read(const DraftRequest& request, const Slot& slot) {
    if (request.rows == 0) return;
    const int64_t start = request.count > 0 ? std::ssize(slot.text) - request.rows : request.start;
    for (int64_t at = 0; at < start + request.rows; ++at) {
      if (at >= start) cell(draft_cache_, slot, at) = slot.text.at(at);
      ASSERT_EQ(cell(draft_cache_, slot, at), slot.text[at]) << "the draft model's KV at " << at;
    }
    ASSERT_GE(start, 0);
  }

  Drafts draft(int32_t count, Slot& slot) {
    Drafts drafts{.count = count};
    Tokens text = slot.text;
    for (int32_t i = 0; i < count; ++i) {
      if (i > 0 && source_ != Speculation::kNgram)
        cell(draft_cache_, slot, std::ssize(text) - 1) = text.back();
      const bool right = hash_of(text) / 50 % 100 < acceptance(text[0]);
      text.push_back(drafts.ids[i] = next_token(text) + (right ? 0 : 1));
      drafts.chances[i] = 0.7F;
    }
    slot.drafts.assign(drafts.ids, drafts.ids + count);
    return drafts;
  }

  Speculation source_;
  Tokens cache_;
  Tokens draft_cache_;
  std::vector<Slot> slots_;
  std::vector<State> states_;
};

}  // namespace tandem::test
