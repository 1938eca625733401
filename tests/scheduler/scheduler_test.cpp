#include "scheduler/scheduler.hpp"

#include <gmock/gmock.h>

#include <array>
#include <map>
#include <random>

#include "tests/scheduler/fake_worker.hpp"
#include "tests/support/errors.hpp"

namespace tandem {
namespace {

using test::FakeWorker;
using test::next_token;
using test::Tokens;
using testing::ElementsAre;

Tokens answer_alone(const Submission& submission, int32_t context) {
  Tokens all = submission.prompt;
  Tokens answer;
  while (std::ssize(answer) < submission.max_tokens && std::ssize(all) < context) {
    int32_t token = next_token(all);
    if (token == submission.stop_tokens[0] && std::ssize(answer) < submission.min_tokens) ++token;
    all.push_back(answer.emplace_back(token));
    if (all.back() == submission.stop_tokens[0]) break;
  }
  return answer;
}

constexpr SchedulerLimits kLimits{.sequences = 4, .step_tokens = 8, .context = 64, .pages = 4};

TEST(Scheduler, RefusesWhatCanNeverFit) {
  Scheduler scheduler(kLimits);
  EXPECT_THAT(
      [&] {
        scheduler.submit({1, Tokens(64), 1});
      },
      test::Refuses("64 tokens", "holds 64"));
  EXPECT_THAT([&] { scheduler.submit({1, {}, 1}); }, test::Refuses("empty"));
  EXPECT_TRUE(scheduler.idle());
  scheduler.submit({1, Tokens(63), 1});
  EXPECT_FALSE(scheduler.idle());
}

/// Runs a scheduler with the default limits, and `depth` plans in flight.
class Crowd {
 public:
  explicit Crowd(size_t depth = 1, int32_t sequences = 256, int32_t pages = 4000)
      : depth_(depth),
        limits_{.sequences = sequences,
                .step_tokens = 512,
                .context = 13000,
                .pages = pages,
                .idle_pages = pages} {}

  void submit(RequestId id, const Tokens& prompt, int32_t max_tokens = 50, uint64_t group = 0) {
    scheduler_.submit({.id = id, .prompt = prompt, .max_tokens = max_tokens, .group = group});
  }
  /// Returns its rows.
  size_t step() {
    for (std::optional<StepPlan> plan; plans_.size() < depth_ && (plan = scheduler_.plan());)
      plans_.push_back(*plan);
    size_t rows = 0;
    for (const SequenceStep& one : plans_.at(0).sequences) rows += one.tokens.size();
    for (const SequenceEvent& event : scheduler_.commit(worker_.run(plans_[0])))
      ++tokens_[event.id];
    plans_.pop_front();
    return rows;
  }
  int steps_until_token(RequestId id) {
    int steps = 0;
    for (; tokens_[id] == 0; ++steps) step();
    return steps;
  }
  SchedulerCounts counts() const { return scheduler_.counts(); }

 private:
  size_t depth_;
  SchedulerLimits limits_;
  Scheduler scheduler_{limits_};
  FakeWorker worker_{limits_};
  std::deque<StepPlan> plans_;
  std::map<RequestId, int> tokens_;
};

TEST(Fairness, AShortRequestPassesLongPrompts) {
  for (const size_t depth : {1, 2}) {
    Crowd crowd(depth);
    crowd.submit(1, Tokens(3000, 1), 1);
    crowd.steps_until_token(1);
    crowd.submit(2, Tokens(12000, 2));
    crowd.submit(3, Tokens(12000, 3));
    crowd.submit(4, Tokens(3000, 4));
    crowd.step();
    crowd.submit(5, Tokens(200, 5), 1);
    EXPECT_LE(crowd.steps_until_token(5), depth);
    crowd.submit(6, Tokens(3100, 1), 1);  // short, as the rest is cached
    EXPECT_LE(crowd.steps_until_token(6), depth);
    EXPECT_LE(crowd.steps_until_token(4), 3000 / 256 + 1);
  }
}

TEST(Fairness, ALongPromptKeepsHalfOfEachStep) {
  Crowd crowd;
  crowd.submit(0, Tokens(2560, 1));
  for (RequestId id = 1; id < 200; ++id) crowd.submit(id, Tokens(100, static_cast<int>(id) + 1), 1);
  EXPECT_EQ(crowd.steps_until_token(0), 9);  // eight halves, and the step that it ends in
}

TEST(Fairness, ALongPromptGoesInSmallChunksOnlyBesideAStream) {
  Crowd crowd;
  crowd.submit(1, Tokens(3), 3);
  crowd.step();
  crowd.submit(2, Tokens(12000, 2));
  EXPECT_THAT((std::array{crowd.step(), crowd.step(), crowd.step()}), ElementsAre(129, 129, 512));
}

TEST(Fairness, ManyChoicesGiveWayToOtherRequests) {
  for (const size_t depth : {1, 2}) {
    for (const int32_t pages : {4000, 813}) {  // short of places, or of pages
      Crowd crowd(depth, 256, pages);
      for (int id = 0; id < 1024; ++id) crowd.submit(id, Tokens(pages < 999 ? 70 : 2, id), 500, 7);
      for (int step = 0; step < 40; ++step) crowd.step();
      for (int id = 2000; id < (pages < 999 ? 2001 : 2010); ++id)
        crowd.submit(id, Tokens(pages < 999 ? 200 : 20, id));
      EXPECT_LE(crowd.steps_until_token(pages < 999 ? 2000 : 2009), 3) << depth << " " << pages;
    }
  }
}

TEST(Fairness, WithOnePlaceRequestsTakeTurns) {
  Crowd crowd(1, 1);
  for (RequestId id = 0; id < 100; ++id) crowd.submit(id, {1}, 2, 7);
  crowd.submit(100, {2});
  EXPECT_EQ(crowd.steps_until_token(100), 3);
}

TEST(Fairness, ChoicesReadTheirLongPromptOnce) {
  Crowd crowd;
  for (RequestId id = 0; id < 4; ++id) crowd.submit(id, Tokens(2001, 1), 9, 7);
  crowd.steps_until_token(3);
  EXPECT_EQ(crowd.counts().cached_tokens, 3 * 2000);
}

TEST(Scheduler, PlansAheadOfAnUnreadTokenAndFreesPagesLate) {
  Scheduler scheduler(kLimits);
  FakeWorker worker(kLimits);
  scheduler.submit({1, {5, 6}, 9});
  const StepPlan first = scheduler.plan().value();
  const StepPlan second = scheduler.plan().value();
  EXPECT_THAT(second.sequences[0].tokens, ElementsAre(kLastOutput));

  EXPECT_EQ(scheduler.cancel(1).value().ending, Ending::kCancelled);
  EXPECT_FALSE(scheduler.cancel(1));
  EXPECT_TRUE(scheduler.commit(worker.run(first)).empty());
  EXPECT_EQ(scheduler.pages().available(), 3);
  EXPECT_TRUE(scheduler.commit(worker.run(second)).empty());
  EXPECT_EQ(scheduler.pages().available(), 4);
}

/// A scheduler that has answered 14 tokens with 6, and has the drafts 7 8 9 1.
class Drafting : public testing::Test {
 protected:
  StepPlan start(Submission submission) {
    submission.prompt = Tokens(14);
    scheduler_.submit(std::move(submission));
    answer(plan(), {6});
    return plan();
  }
  StepPlan plan() { return scheduler_.plan().value(); }
  Tokens answer(const StepPlan& plan, const Tokens& drawn) {
    StepResult result{plan.step, {{}}, {{4, {7, 8, 9, 1}}}};
    for (const int32_t id : drawn) result.tokens[0].push_back({.id = id, .finite = 1});
    Tokens accepted;
    for (const SequenceEvent& event : scheduler_.commit(result)) {
      accepted.push_back(event.token.value().id);
    }
    return accepted;
  }
  Scheduler& scheduler() { return scheduler_; }

 private:
  Scheduler scheduler_{{.sequences = 1,
                        .step_tokens = 16,
                        .context = 64,
                        .pages = 4,
                        .drafts = {Speculation::kNgram, 5, /*adaptive=*/false}}};
};

TEST_F(Drafting, GoesOnFromTheFirstWrongDraft) {
  const StepPlan drafted = start({.max_tokens = 20, .sampling = {.frequency_penalty = 1}});
  EXPECT_THAT(drafted.sequences[0].tokens, ElementsAre(6, 7, 8, 9, 1));
  EXPECT_THAT(answer(drafted, {7, 8, 30}), ElementsAre(7, 8, 30));
  const SequenceStep next = plan().sequences[0];
  EXPECT_EQ(next.tokens.at(0), 30);
  EXPECT_EQ(next.start, 17);
  EXPECT_EQ(scheduler().counts().draft_tokens, 4);
  EXPECT_EQ(scheduler().counts().accepted_tokens, 2);
}

TEST_F(Drafting, QueuesAStepBehindDraftsThatAreNotYetVerified) {
  start({.max_tokens = 20});
  const SequenceStep queued = plan().sequences[0];
  EXPECT_EQ(queued.anchor, Anchor::kNewest);
  EXPECT_EQ(queued.tokens, Tokens(6, kLastOutput));
}

TEST_F(Drafting, EndsAtAStopTokenAmongTheDrafts) {
  const StepPlan drafted = start({.max_tokens = 20, .stop_tokens = {8}});
  EXPECT_THAT(answer(drafted, {7, 8, 9, 1, 2}), ElementsAre(7, 8));
  EXPECT_TRUE(scheduler().idle());
}

TEST_F(Drafting, BansStopTokensInNoRowBeyondTheLeastLength) {
  const StepPlan drafted = start({.max_tokens = 20, .stop_tokens = {40}, .min_tokens = 3});
  EXPECT_THAT(drafted.sequences[0].tokens, ElementsAre(6, 7));
  EXPECT_FALSE(scheduler().plan()) << "the ban depends on whether 7 is right";
  answer(drafted, {7, 8});
  EXPECT_TRUE(plan().sequences[0].biases.empty());
}

TEST(Scheduler, ANonFiniteRowEndsOnlyItsOwnRequest) {
  Scheduler scheduler(kLimits);
  scheduler.submit({1, {5}, 9});
  scheduler.submit({2, {5}, 9});
  const int64_t step = scheduler.plan().value().step;
  const auto events = scheduler.commit({step, {{{0, 0, 0}}, {{3, 0, 1}}}});
  EXPECT_EQ(events.at(0).ending, Ending::kNotFinite);
  EXPECT_FALSE(events.at(0).token);
  EXPECT_EQ(scheduler.plan().value().sequences.size(), 1);
}

TEST(Scheduler, ComputesOnlyWhatThePrefixCacheLacks) {
  SchedulerLimits limits{.sequences = 2, .step_tokens = 99, .context = 64, .pages = 8};
  limits.idle_pages = 8;
  Scheduler scheduler(limits);
  FakeWorker worker(limits);
  const auto first_step = [&](const Tokens& prompt) {
    scheduler.submit({1, prompt, 1, {}, {.presence_penalty = 1}});
    const StepPlan plan = scheduler.plan().value();
    EXPECT_EQ(scheduler.commit(worker.run(plan)).at(0).cached_tokens, plan.sequences[0].start);
    EXPECT_EQ(scheduler.pages().available(), 8);
    return plan.sequences[0];
  };
  Tokens prompt(40, 3);
  EXPECT_EQ(first_step(prompt).start, 0);
  EXPECT_EQ(first_step(prompt).skipped, Tokens(32, 3));
  EXPECT_EQ(first_step(Tokens(32, 3)).start, 16);  // the last token's logits are needed
  prompt[20] = 4;
  EXPECT_EQ(first_step(prompt).start, 16);
  prompt[0] = 4;
  EXPECT_EQ(first_step(prompt).start, 0);
}

TEST(Scheduler, ADecodeStepCarriesOnlyThePageThatItAdds) {
  const SchedulerLimits limits{.sequences = 1, .step_tokens = 9999, .context = 9999, .pages = 625};
  for (const int length : {10 * kPageTokens, 600 * kPageTokens}) {
    Scheduler scheduler(limits);
    FakeWorker worker(limits);
    scheduler.submit({1, Tokens(length), 3});
    std::vector<int64_t> carried;
    while (const std::optional<StepPlan> plan = scheduler.plan()) {
      carried.push_back(std::ssize(plan->sequences[0].pages));
      scheduler.commit(worker.run(*plan));
    }
    EXPECT_THAT(carried, ElementsAre(length / kPageTokens, 1, 0));
  }
}

/// Answers one request at a time with a recurrent model, with two plans in flight.
class RecurrentChat {
 public:
  static constexpr int32_t kEndOfTurn = 99;

  RecurrentChat(int32_t snapshots, Speculation source)
      : limits_{.sequences = 2,
                .step_tokens = 100,
                .context = 3000,
                .pages = 900,
                .idle_pages = 900,
                .drafts = {source, 7, /*adaptive=*/false},
                .recurrent = true,
                .snapshots = snapshots} {}

  /// Adds the answer to `text`, and returns the tokens that were cached.
  int32_t ask(Tokens& text, int32_t max_tokens) {
    scheduler_.submit({1, text, max_tokens, {kEndOfTurn}});
    int32_t cached = 0;
    for (std::deque<StepPlan> plans; !scheduler_.idle(); plans.pop_front()) {
      for (std::optional<StepPlan> plan; plans.size() < 2 && (plan = scheduler_.plan());)
        plans.push_back(*plan);
      for (const SequenceEvent& event : scheduler_.commit(worker_.run(plans.front()))) {
        cached = event.cached_tokens;
        text.push_back(event.token.value().id);
      }
    }
    return cached;
  }

 private:
  SchedulerLimits limits_;
  Scheduler scheduler_{limits_};
  FakeWorker worker_{limits_};
};

Tokens followed_by(Tokens text, int32_t count, int32_t token) {
  text.insert(text.end(), count, token);
  return text;
}

TEST(Snapshots, LetTheNextTurnRecomputeAtMost64SharedTokens) {
  for (const Speculation source : {Speculation::kNone, Speculation::kMtp}) {
    for (int32_t length = 50; length < 400; length += 7) {
      SCOPED_TRACE(length);
      RecurrentChat chat(6, source);
      Tokens text(length, 1);
      chat.ask(text, 3 * length / 2);
      // All of the answer, all but its last tokens, or none of it and not the prompt's "<think>".
      for (const int64_t shared : {std::ssize(text), std::ssize(text) - 5, int64_t{length} - 3}) {
        Tokens next = followed_by({text.begin(), text.begin() + shared}, 9, 77);
        EXPECT_GE(chat.ask(next, 1), shared - 64);
      }
    }
  }
}

TEST(Snapshots, ServeASharedBeginning) {
  for (const int32_t last : {RecurrentChat::kEndOfTurn, 2}) {
    RecurrentChat chat(4, Speculation::kNone);
    std::vector<int32_t> cached;
    for (int32_t user = 3; user < 9; ++user) {
      Tokens text = followed_by(followed_by(Tokens(200, 1), 1, last), 300, user);
      cached.push_back(chat.ask(text, 70));
    }
    // Unless a system prompt ends there, it takes a second request to show where they part.
    EXPECT_THAT(cached, ElementsAre(0, last == 2 ? 0 : 192, 192, 192, 192, 192));
  }
}

TEST(Snapshots, WithNoRoomForOneThereAreNoHits) {
  RecurrentChat chat(0, Speculation::kNone);
  Tokens text(100, 1);
  chat.ask(text, 40);
  EXPECT_EQ(chat.ask(text, 1), 0);
}

TEST(Scheduler, GivesEachStageAShareOfTheDecodesAndOfALongPrompt) {
  const SchedulerLimits limits{.sequences = 8,
                               .step_tokens = 64,
                               .context = 999,
                               .pages = 99,
                               .stages = 2,
                               .least_chunk = 8};
  Scheduler scheduler(limits);
  FakeWorker worker(limits);
  for (RequestId id = 0; id < 7; ++id) scheduler.submit({id, {5}, 2});
  const StepPlan prompts = scheduler.plan().value();
  EXPECT_FALSE(scheduler.plan());
  scheduler.commit(worker.run(prompts));
  EXPECT_EQ(scheduler.plan().value().sequences.size(), 4);
  EXPECT_EQ(scheduler.plan().value().sequences.size(), 3);

  scheduler.submit({7, Tokens(40), 1});
  int chunks = 0;
  while (scheduler.plan()) ++chunks;
  EXPECT_GE(chunks, 3);
}

/// Random arrivals and cancellations in a small pool, with several plans in flight.
class Traffic {
 public:
  explicit Traffic(uint32_t seed) : random_(seed) {}

  SchedulerCounts run() {
    for (int turn = 0; submitted_.size() < 20 || !scheduler_.idle(); ++turn) {
      if (submitted_.size() < 20 && draw(0, 2) == 0) submit();
      if (draw(0, 40) == 0) note(scheduler_.cancel(draw(0, 19)));
      if (!advance() && !scheduler_.idle()) throw std::logic_error("stuck with work to do");
      if (turn > 100000) throw std::logic_error("no end");
    }
    EXPECT_EQ(scheduler_.pages().available(), limits_.pages);
    EXPECT_EQ(endings_.size(), submitted_.size());
    for (const Submission& submission : submitted_) {
      Tokens expected = answer_alone(submission, limits_.context);
      const Tokens& seen = answers_[submission.id];
      if (endings_[submission.id] == Ending::kCancelled) expected.resize(seen.size());
      EXPECT_EQ(seen, expected);
    }
    return scheduler_.counts();
  }

 private:
  int32_t draw(int32_t least, int32_t most) {
    return least + static_cast<int32_t>(random_() % (most - least + 1));
  }

  void submit() {
    Submission submission{submitted_.size(), Tokens(draw(1, 40)), draw(1, 70), {draw(0, 60)}};
    for (int32_t& token : submission.prompt) token = draw(0, 49);
    if (!submitted_.empty() && draw(0, 2) > 0) {  // the next turn of an earlier conversation
      const Submission& earlier = submitted_[draw(0, static_cast<int32_t>(submitted_.size()) - 1)];
      Tokens history = earlier.prompt;
      for (const int32_t token : answers_[earlier.id]) history.push_back(token);
      submission.prompt.insert(submission.prompt.begin(), history.begin(), history.end());
      submission.prompt.resize(std::min<size_t>(submission.prompt.size(), draw(17, 70)));
    }
    if (draw(0, 1) == 0) submission.sampling.presence_penalty = 1;
    if (draw(0, 2) == 0) submission.min_tokens = draw(1, 40);
    submission.group = draw(0, 2);
    scheduler_.submit(submitted_.emplace_back(submission));
  }

  bool advance() {
    if (const std::optional<StepPlan> plan = scheduler_.plan()) {
      in_flight_.push_back(*plan);
      int64_t rows = 0;
      int64_t skipped = 0;
      for (const SequenceStep& step : in_flight_.back().sequences) {
        rows += std::ssize(step.tokens);
        EXPECT_TRUE(limits_.stages == 1 || std::ranges::count(step.tokens, kLastOutput) == 0);
        skipped += std::ssize(step.skipped);
      }
      EXPECT_LE(rows, limits_.step_tokens);
      EXPECT_LE(skipped, limits_.context);
      if (in_flight_.size() < depth_) return true;
    }
    if (in_flight_.empty()) return false;
    for (const SequenceEvent& event : scheduler_.commit(worker_.run(in_flight_[0]))) note(event);
    in_flight_.pop_front();
    return true;
  }

  void note(const std::optional<SequenceEvent>& event) {
    if (!event) return;
    EXPECT_EQ(endings_.count(event->id), 0);
    if (event->token) answers_[event->id].push_back(event->token->id);
    if (event->ending) endings_[event->id] = *event->ending;
  }

  std::mt19937 random_;
  SchedulerLimits limits_{
      .sequences = draw(1, 8),
      .step_tokens = draw(1, 48),
      .context = 80,
      .pages = draw(5, 14),
      .idle_pages = draw(0, 12),
      .stages = draw(0, 1) == 0 ? 1 : draw(2, 4),
      .least_chunk = draw(1, 8),
      .drafts = {static_cast<Speculation>(draw(0, 3)), draw(1, 7), draw(0, 1) == 0},
      .recurrent = draw(0, 1) == 0,
      .snapshots = draw(0, 9)};
  size_t depth_ = limits_.stages > 1 ? limits_.stages : draw(1, 3);
  Scheduler scheduler_{limits_};
  FakeWorker worker_{limits_};
  std::deque<StepPlan> in_flight_;
  std::vector<Submission> submitted_;
  std::map<RequestId, Tokens> answers_;
  std::map<RequestId, Ending> endings_;
};

#ifdef __SANITIZE_ADDRESS__
constexpr uint32_t kTrafficSeeds = 200;  // each takes ten times as long
#else
constexpr uint32_t kTrafficSeeds = 1200;
#endif

TEST(Scheduler, AnswersEveryRequestAsIfItRanAlone) {
  SchedulerCounts all;
  for (uint32_t seed = 0; seed < kTrafficSeeds; ++seed) {
    SCOPED_TRACE(seed);
    all += Traffic(seed).run();
  }
  EXPECT_GT(all.cached_tokens, 10000) << "the traffic should share prefixes";
  EXPECT_GT(all.preemptions, 100) << "the traffic should force pre-emption";
  EXPECT_GT(all.accepted_tokens, 1000) << "some drafts should be right";
  EXPECT_GT(all.draft_tokens - all.accepted_tokens, 1000) << "and some wrong";
}

}  // namespace
}  // namespace tandem
