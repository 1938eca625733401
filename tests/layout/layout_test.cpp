#include "layout/layout.hpp"

#include <gmock/gmock.h>

namespace tandem {
namespace {

using testing::Each;
using testing::ElementsAre;

Layout layout_of(int64_t query_heads, int64_t kv_heads, int ranks) {
  return tensor_parallel_layout(
      {.query_heads = query_heads, .kv_heads = kv_heads, .ffn = 1000, .vocab = 151936}, ranks);
}

std::vector<int64_t> sizes(const Layout& layout, Range Shard::*axis) {
  std::vector<int64_t> all;
  all.reserve(layout.shards.size());
  for (const Shard& shard : layout.shards) all.push_back((shard.*axis).size());
  return all;
}

TEST(Layout, SplitsHeadsThatTheRanksDoNotDivide) {
  const Layout layout = layout_of(28, 4, 3);
  EXPECT_THAT(sizes(layout, &Shard::query_heads), ElementsAre(10, 9, 9));
  EXPECT_THAT(sizes(layout, &Shard::kv_heads), Each(2));
  EXPECT_THAT(layout.shards[1].first_query, ElementsAre(0, 4, 9));
}

TEST(Layout, KeepsOneKvHeadARankWhereThatCostsNothing) {
  EXPECT_THAT(sizes(layout_of(28, 4, 8), &Shard::query_heads), ElementsAre(4, 3, 4, 3, 4, 3, 4, 3));
  EXPECT_THAT(sizes(layout_of(28, 4, 8), &Shard::kv_heads), Each(1));
  EXPECT_THAT(sizes(layout_of(28, 4, 9), &Shard::kv_heads), Each(1));
}

TEST(Layout, CoversEverythingOnceAndEvenly) {
  for (const int64_t kv_heads : {1, 2, 3, 4, 8}) {
    for (const int64_t group : {1, 2, 5, 7}) {
      for (int ranks = 1; ranks <= 40; ++ranks) {
        SCOPED_TRACE(testing::Message() << kv_heads * group << "/" << kv_heads << " on " << ranks);
        Shard previous;
        for (const Shard& shard : layout_of(kv_heads * group, kv_heads, ranks).shards) {
          for (const auto axis : {&Shard::query_heads, &Shard::ffn, &Shard::vocab}) {
            ASSERT_EQ((shard.*axis).begin, (previous.*axis).end);
            ASSERT_GE((shard.*axis).size(), 0);
          }
          ASSERT_LE(shard.query_heads.size(), ceil_div(kv_heads * group, ranks));
          ASSERT_LE(shard.vocab.size(), ceil_div(151936, ranks) + 32);
          ASSERT_EQ(std::ssize(shard.first_query), shard.kv_heads.size() + 1);
          ASSERT_EQ(shard.first_query.front(), 0);
          ASSERT_EQ(shard.first_query.back(), shard.query_heads.size());
          for (int64_t k = 0; k < shard.kv_heads.size(); ++k) {
            ASSERT_LT(shard.first_query[k], shard.first_query[k + 1]);
            for (int64_t q = shard.first_query[k]; q < shard.first_query[k + 1]; ++q) {
              ASSERT_EQ((shard.query_heads.begin + q) / group, shard.kv_heads.begin + k);
            }
          }
          previous = shard;
        }
        ASSERT_EQ(previous.query_heads.end, kv_heads * group);
        ASSERT_EQ(previous.ffn.end, 1000);
        ASSERT_EQ(previous.vocab.end, 151936);
      }
    }
  }
}

}  // namespace
}  // namespace tandem
