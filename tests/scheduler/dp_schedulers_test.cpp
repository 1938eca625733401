#include "scheduler/dp_schedulers.hpp"

#include <gmock/gmock.h>

namespace tandem {
namespace {

class SharedBudget : public testing::Test {
 protected:
  void submit(int dp_group, int tokens) {
    schedulers_.submit(dp_group,
                       {.id = next_id_++, .prompt = std::vector(tokens, 1), .max_tokens = 99});
  }

  /// The rows of each DP group in the next step.
  std::vector<int> step() {
    const StepPlan plan = schedulers_.plan().value();
    std::vector<int> rows(4);
    StepResult result{.step = plan.step};
    for (const SequenceStep& sequence : plan.sequences) {
      rows[sequence.dp_group] += static_cast<int>(sequence.tokens.size());
      result.tokens.emplace_back(sequence.logit_rows, SampledToken{.id = 2, .finite = 1});
    }
    schedulers_.commit(std::move(result));
    return rows;
  }

 private:
  DpSchedulers schedulers_{
      {.sequences = 4, .step_tokens = 256, .context = 2048, .pages = 512, .dp_groups = 4}};
  RequestId next_id_ = 0;
};

TEST_F(SharedBudget, ALonePromptTakesAsFewStepsAsUnderTp) {
  submit(1, 1000);
  for (const int rows : {256, 256, 256, 232, 1})
    EXPECT_THAT(step(), testing::ElementsAre(0, rows, 0, 0));
}

TEST_F(SharedBudget, StreamsGoOnAndPromptsShareTheRest) {
  submit(3, 5);
  submit(3, 5);
  step();
  submit(0, 1000);
  submit(1, 1500);
  submit(2, 20);
  EXPECT_THAT(step(), testing::ElementsAre(117, 117, 20, 2));
}

}  // namespace
}  // namespace tandem
