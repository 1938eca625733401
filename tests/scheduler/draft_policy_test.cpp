// The number of drafts, on workers whose costs and acceptance are made up.

#include "scheduler/draft_policy.hpp"

#include "tests/scheduler/fake_worker.hpp"

namespace tandem::test {
namespace {

constexpr FakeWorker::Costs kSlowLink{.step = 1, .row = 0.04};
constexpr FakeWorker::Costs kOneCore{.step = 0.6, .row = 0.3, .drafter_share = 0.08};

/// Requests whose first tokens count up from 0.
struct Load {
  Speculation source = Speculation::kDraftModel;
  FakeWorker::Costs costs;
  int streams = 1;
  int32_t prompt = 64;
  int32_t answer = 200;
  std::function<uint32_t(int32_t)> acceptance = [](int32_t) { return 75; };
  std::function<void(const StepPlan&)> on_plan = [](const StepPlan&) {};

  double seconds(DraftSettings drafts) const {
    const SchedulerLimits limits{
        .sequences = streams, .step_tokens = 512, .context = 4096, .pages = 999, .drafts = drafts};
    Scheduler scheduler(limits);
    FakeWorker worker(limits);
    worker.costs = costs;
    worker.acceptance = acceptance;
    for (int i = 0; i < streams; ++i)
      scheduler.submit({static_cast<RequestId>(i), Tokens(prompt, i), answer});
    while (const std::optional<StepPlan> plan = scheduler.plan()) {
      on_plan(*plan);
      scheduler.commit(worker.run(*plan));
    }
    return worker.seconds;
  }
  double gain() const { return seconds({}) / seconds({source, kMaxDraftTokens}); }
};

TEST(DraftPolicy, ComesNearTheBestFixedCount) {
  for (const Speculation source : {Speculation::kNgram, Speculation::kDraftModel}) {
    for (const FakeWorker::Costs costs : {kSlowLink, kOneCore}) {
      const Load load{source, costs, 1, 64, 1000};
      double best = INFINITY;
      for (int count = 1; count <= kMaxDraftTokens; ++count) {
        best = std::min(best, load.seconds({source, count, false}));
      }
      EXPECT_LT(load.seconds({source, kMaxDraftTokens}), 1.08 * best) << costs.row;
    }
  }
}

TEST(DraftPolicy, LosesLittleWhereDraftsCannotPay) {
  const auto never = [](int32_t) { return 0; };
  for (const Speculation source : {Speculation::kNgram, Speculation::kDraftModel}) {
    EXPECT_GT((Load{.source = source, .costs = kOneCore, .acceptance = never}.gain()), 0.95);
    EXPECT_GT((Load{.source = source, .costs = kOneCore, .streams = 16}.gain()), 0.99);
  }
  EXPECT_GT((Load{.costs = kOneCore, .prompt = 3000, .answer = 20}.gain()), 0.99)
      << "reading the prompt would never pay for itself";
  EXPECT_GT((Load{.costs = {1, 0.04, /*drafter_share=*/1}}.gain()), 0.9)
      << "it is as slow as its target";
}

TEST(DraftPolicy, GivesEachSequenceTheDraftsThatItEarns) {
  std::array<int64_t, 2> drafts{};
  Load load{.costs = kSlowLink, .streams = 2, .answer = 400};
  load.acceptance = [](int32_t first) { return first == 0 ? 95 : 5; };
  load.on_plan = [&](const StepPlan& plan) {
    if (plan.sequences.size() < 2) return;
    for (const SequenceStep& step : plan.sequences) drafts.at(step.slot) += step.drafts;
  };
  load.seconds({load.source, kMaxDraftTokens});
  EXPECT_GT(drafts[0], 3 * drafts[1]);
}

TEST(DraftPolicy, TriesAgainAfterAStretchOfWrongDrafts) {
  int64_t step = 0;
  Load load{.costs = kOneCore, .answer = 1000};
  load.acceptance = [&](int32_t) { return step < 100 ? 0 : 95; };
  load.on_plan = [&](const StepPlan& plan) { step = plan.step; };
  EXPECT_GT(load.gain(), 1.3);
}

TEST(CostCurve, InterpolatesAndOutlivesADisturbedMeasurement) {
  CostCurve curve(8);
  curve.add(1, 10, 0);
  EXPECT_DOUBLE_EQ(curve(9), 20);
  EXPECT_FALSE(curve.knows(2));
  curve.add(5, 14, 1);
  EXPECT_DOUBLE_EQ(curve(3), 12);
  curve.add(3, 99, 2);
  EXPECT_DOUBLE_EQ(curve(3), 14);
  curve.add(5, 14, 600);
  EXPECT_FALSE(curve.knows(1));
}

}  // namespace
}  // namespace tandem::test
