#include "scheduler/drafter.hpp"

#include <gmock/gmock.h>

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Tokens = std::vector<int32_t>;

TEST(Drafter, FollowsTheLongestMatchAndNotTheLatest) {
  const Tokens text{1, 2, 3, 4, 5, 10, 11, 12, 13, 3, 4, 5, 20, 1, 2, 3, 4, 5};
  EXPECT_THAT(Drafter().draft(text, 7), ElementsAre(10, 11, 12));
  EXPECT_THAT(Drafter().draft(text, 2), ElementsAre(10, 11));
}

TEST(Drafter, GoesRoundACycle) {
  EXPECT_THAT(Drafter().draft(Tokens{1, 2, 1, 2, 1, 2, 1, 2, 1}, 7), ElementsAre(2, 1, 2, 1, 2));
}

TEST(Drafter, HasNothingForTextThatIsNew) {
  EXPECT_THAT(Drafter().draft(Tokens{1}, 7), IsEmpty());
  EXPECT_THAT(Drafter().draft(Tokens{1, 2, 3, 1, 2}, 7), IsEmpty());
}

TEST(Drafter, BacksOffAfterMissesAndRecoversAfterAHit) {
  const Tokens text{1, 2, 3, 4, 9, 8, 1, 2, 3, 4};
  Drafter drafter;
  EXPECT_THAT(drafter.draft(text, 7), ElementsAre(9, 8));
  drafter.learn(2, 0);
  EXPECT_THAT(drafter.draft(text, 7), ElementsAre(9));
  drafter.learn(1, 0);
  EXPECT_THAT(drafter.draft(text, 7), IsEmpty());
  drafter.learn(5, 5);
  EXPECT_THAT(drafter.draft(text, 7), ElementsAre(9));
}

}  // namespace
}  // namespace tandem
