#include "scheduler/request_router.hpp"

#include <gtest/gtest.h>

namespace tandem {
namespace {

using Tokens = std::vector<int32_t>;

TEST(RequestRouter, SteersAroundALongPromptUntilItHasBeenRead) {
  RequestRouter router(2, 0);
  EXPECT_EQ(router.assign(0, Tokens(5000)), 0);
  for (RequestId id = 1; id < 5; ++id) EXPECT_EQ(router.assign(id, Tokens(100)), 1);
  router.started(0);
  EXPECT_EQ(router.assign(5, Tokens(100)), 0);
  for (RequestId id = 1; id < 5; ++id) router.ended(id);
  EXPECT_EQ(router.assign(6, Tokens(100)), 1);
}

TEST(RequestRouter, SendsAConversationBackToItsCacheUnlessThatIsMuchBusier) {
  RequestRouter router(2, 100000);
  router.assign(0, Tokens(9, 1));
  EXPECT_EQ(router.assign(1, Tokens(600, 2)), 1);
  router.ended(0);
  router.ended(1);
  for (RequestId id = 2; id < 5; ++id) EXPECT_EQ(router.assign(id, Tokens(640, 2)), 1);
  EXPECT_EQ(router.assign(5, Tokens(640, 2)), 0);
}

}  // namespace
}  // namespace tandem
