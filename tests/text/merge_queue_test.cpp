#include "text/tokenizer/merge_queue.hpp"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace tandem {
namespace {

TEST(MergeQueue, GivesTheLowestRankAndThenTheLeftmostForWordsOfAnyLength) {
  std::mt19937 random(1);
  MergeQueue queue;
  for (int word = 0; word < 60; ++word) {
    const uint32_t ranks = uint32_t{1} << random() % 25;
    std::multiset<std::pair<uint32_t, int32_t>> expected;
    const auto offer = [&] {
      const MergeQueue::Entry entry{static_cast<uint32_t>(1 + random() % ranks),
                                    static_cast<int32_t>(random() % 1000)};
      queue.push(entry);
      expected.emplace(entry.rank, entry.position);
    };
    queue.start(word % 3 == 0 ? 10 : 1000);
    for (int i = 0; i < 300; ++i) offer();
    while (!expected.empty()) {
      ASSERT_FALSE(queue.empty());
      const MergeQueue::Entry entry = queue.pop();
      ASSERT_EQ(std::pair(entry.rank, entry.position), *expected.begin());
      expected.erase(expected.begin());
      while (random() % 5 < 2) offer();
    }
    ASSERT_TRUE(queue.empty());
  }
}

}  // namespace
}  // namespace tandem
