#include "parallel/layout.hpp"

#include <gmock/gmock.h>

#include <random>

#include "tests/support/errors.hpp"

namespace tandem {
namespace {

using testing::Each;
using testing::ElementsAre;

Layout layout_of(int64_t query_heads, int64_t kv_heads, int ranks) {
  return make_layout(
      {.layers = 1, .query_heads = query_heads, .kv_heads = kv_heads, .ffn = 1000, .vocab = 151936},
      {.tensor = ranks}, std::vector<std::string>(ranks));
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

ModelShape half_billion() {
  return {.layers = 24,
          .hidden = 896,
          .query_heads = 14,
          .kv_heads = 2,
          .head_dim = 64,
          .ffn = 4864,
          .vocab = 151936,
          .layer_sizes = std::vector(24, PartSize{14.9e6, 29.8e6}),
          .table_size = {136e6, 272e6}};
}

ModelShape random_shape(std::mt19937& random) {
  const auto draw = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  ModelShape shape{.layers = draw(7),
                   .hidden = 64,
                   .kv_heads = draw(4),
                   .head_dim = 8,
                   .ffn = draw(600),
                   .vocab = draw(300)};
  shape.query_heads = shape.kv_heads * draw(5);
  shape.tied = draw(2) == 1;
  if (shape.tied) shape.vocab *= 20;
  if (draw(2) == 1) shape.quantization = {DType::kFloat8, 128, 128};
  if (draw(3) > 1)
    shape.experts = {draw(9), 1, draw(300), draw(300), std::vector(shape.layers, true)};
  return shape;
}

/// How many of a replica's ranks hold each of `count` things.
std::vector<int> holders(const Layout& layout, int replica, int64_t count,
                         const std::function<Range(const Shard&, const RankCoords&)>& held) {
  std::vector<int> all(count);
  for (size_t rank = 0; rank < layout.coords.size(); ++rank) {
    if (layout.coords[rank].replica != replica) continue;
    const Range range = held(layout.shards[rank], layout.coords[rank]);
    for (int64_t index = range.begin; index < range.end; ++index) ++all.at(index);
  }
  return all;
}

void expect_exact_cover(const ModelShape& shape, const Layout& layout, int replica) {
  const auto expect_once = [&](int64_t count, const auto& held) {
    ASSERT_THAT(holders(layout, replica, count, held), Each(1));
  };
  expect_once(shape.vocab, [](const Shard& shard, const RankCoords&) { return shard.embedding; });
  const int stages = layout.parallelism.pipeline;
  for (int stage = 0; stage < stages; ++stage) {
    const auto head = [&](const Shard& shard, const RankCoords& coords) {
      return coords.stage == stage ? shard.vocab : Range{};
    };
    const int copies = stage == stages - 1 ? 1 : 0;
    ASSERT_THAT(holders(layout, replica, shape.vocab, head), Each(copies));
  }
  for (int64_t layer = 0; layer < shape.layers; ++layer) {
    const auto in_layer = [&](int64_t count, Range Shard::*axis, int dp_group, int64_t expert) {
      expect_once(count, [&](const Shard& shard, const RankCoords& coords) {
        const bool holds = shard.layers.contains(layer) &&
                           (dp_group < 0 || coords.dp_group == dp_group) &&
                           (expert < 0 || shard.experts.contains(expert));
        return holds ? shard.*axis : Range{};
      });
    };
    in_layer(shape.ffn, &Shard::ffn, -1, -1);
    in_layer(shape.experts.shared_width, &Shard::shared_width, -1, -1);
    for (int dp_group = 0; dp_group < layout.parallelism.dp_groups(); ++dp_group) {
      in_layer(shape.query_heads, &Shard::query_heads, dp_group, -1);
    }
    for (int64_t expert = 0; expert < shape.experts.count; ++expert) {
      in_layer(shape.experts.width, &Shard::expert_width, -1, expert);
    }
  }
}

TEST(Layout, EveryLayoutCoversEachWeightOnceInEachReplica) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 60; ++trial) {
    const ModelShape shape = random_shape(random);
    const int ranks = 1 + trial % 12;
    std::vector<std::string> hosts;
    std::vector<double> free_memory;
    for (int rank = 0; rank < ranks + trial % 2; ++rank) {
      hosts.push_back(std::to_string(random() % 3));
      if (trial % 5 < 2) free_memory.push_back(static_cast<double>(1 + random() % 9));
    }
    for (const Parallelism& parallelism : parallelisms_for(shape, ranks)) {
      SCOPED_TRACE(testing::Message() << "trial " << trial << ", " << parallelism.flags());
      const Layout layout = make_layout(shape, parallelism, hosts, free_memory);
      ASSERT_EQ(layout.lead_of(0), 0);
      ASSERT_EQ(std::ranges::count_if(layout.coords, &RankCoords::idle), trial % 2);
      for (int replica = 0; replica < parallelism.replicas(); ++replica) {
        expect_exact_cover(shape, layout, replica);
        int64_t next = 0;
        for (const int rank : layout.pipeline_of(layout.lead_of(replica))) {
          ASSERT_EQ(layout.shards[rank].layers.begin, next);
          ASSERT_GT(layout.shards[rank].layers.end, next);
          next = layout.shards[rank].layers.end;
        }
      }
    }
  }
}

TEST(Layout, KeepsGroupsOnOneHostHoweverRanksAreNumbered) {
  const std::vector<std::string> hosts{"a", "b", "a", "c", "b", "a"};
  const Layout layout = make_layout(half_billion(), {.tensor = 2, .data = 3}, hosts);
  EXPECT_THAT(layout.group_of(0), ElementsAre(0, 2));
  EXPECT_THAT(layout.group_of(4), ElementsAre(1, 4));
  EXPECT_THAT(layout.group_of(3), ElementsAre(5, 3));
}

TEST(Layout, GivesTheStageWithTheHeadFewerLayers) {
  const Layout layout = make_layout(half_billion(), {.pipeline = 2}, std::vector<std::string>(2));
  EXPECT_THAT(sizes(layout, &Shard::layers), ElementsAre(16, 8));
}

TEST(Layout, FollowsUnequalMemory) {
  const std::vector<std::string> hosts(2);
  const std::vector<double> free_memory{24, 12};
  const Layout tensor = make_layout(half_billion(), {.tensor = 2}, hosts, free_memory);
  EXPECT_THAT(sizes(tensor, &Shard::query_heads), ElementsAre(9, 5));
  EXPECT_THAT(sizes(tensor, &Shard::ffn), ElementsAre(3232, 1632));
  const Layout pipeline = make_layout(half_billion(), {.pipeline = 2}, hosts, free_memory);
  EXPECT_THAT(sizes(pipeline, &Shard::layers), ElementsAre(19, 5));
}

TEST(Parallelism, GroupsTakeTheRanksThatRemain) {
  EXPECT_EQ(complete({.pipeline = 2}, half_billion(), 8).flags(), "-tp 4 -pp 2");
  EXPECT_EQ(complete({.data = 2}, half_billion(), 2).flags(), "-tp 1 -dp 2");
  EXPECT_EQ(complete({.dp_attention = true}, half_billion(), 8).flags(),
            "-tp 8 -dp 8 --enable-dp-attention");
}

TEST(Parallelism, DataWithExpertParallelMeansWhatItDoesInVllm) {
  ModelShape shape = half_billion();
  shape.experts.count = 16;
  EXPECT_EQ(complete({.tensor = 1, .data = 8, .expert = true}, shape, 8),
            (Parallelism{8, 1, 8, true, true}));
  EXPECT_EQ(complete({.data = 2, .expert = true}, shape, 8), (Parallelism{8, 1, 2, true, true}));
  EXPECT_EQ(complete({.tensor = 4, .data = 2, .expert = true}, shape, 8),
            (Parallelism{8, 1, 2, true, true}));
}

TEST(Parallelism, AnImpossibleOneIsRefusedWithThePossibleOnes) {
  const auto completing = [](ParallelismRequest request, int ranks) {
    return [=] { complete(request, half_billion(), ranks); };
  };
  EXPECT_THAT(completing({.tensor = 3}, 2),
              test::Refuses("takes 3 ranks", R"("-tp 2", "-tp 1 -pp 2", "-tp 1 -dp 2")"));
  EXPECT_THAT(completing({.pipeline = 25}, 25), test::Refuses("has 24", "-tp 5 -pp 5"));
  EXPECT_THAT(completing({.expert = true}, 2), test::Refuses("needs a model with experts"));
  EXPECT_THAT(completing({.data = 3, .dp_attention = true}, 4), test::Refuses("must divide -tp 4"));
}

}  // namespace
}  // namespace tandem
