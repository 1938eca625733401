#include "planner/planner.hpp"

#include <gmock/gmock.h>

#include <random>

#include "planner/advice.hpp"
#include "planner/suggestions.hpp"
#include "tests/support/files.hpp"

namespace tandem {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr uint64_t kGiB = uint64_t{1} << 30;

ModelSpec shipped(const char* name) {
  return read_model_spec(
      Config::load(test::demo_model() / "../../configs/models" / name / "config.json"));
}

ModelSpec fourteen_billion() {
  const test::TempFolder folder;
  return read_model_spec(Config::load(folder.write("config.json", R"({"model_type": "qwen2",
      "num_hidden_layers": 48, "hidden_size": 5120, "num_attention_heads": 40,
      "num_key_value_heads": 8, "intermediate_size": 13824, "vocab_size": 152064})")));
}

const ModelSpec kHalfB = shipped("qwen2.5-0.5b");
const ModelSpec k7B = shipped("qwen2.5-7b");
const ModelSpec k14B = fourteen_billion();

ModelSpec deepseek_v3() { return shipped("deepseek-v3"); }

constexpr Link kNvLink{6e-6, 350e9};
constexpr Link kInfiniBand{20e-6, 360e9};
constexpr Link kGigabit{40e-6, 118e6};
constexpr Link kMegabit{500e-6, 118e3};
constexpr Link kFarAway{5e-3, 118e6};

Cluster gpus(int hosts, int per_host, uint64_t free_memory, Link between = kInfiniBand) {
  Cluster cluster{.gpu = true, .within_host = kNvLink, .between_hosts = between};
  for (int rank = 0; rank < hosts * per_host; ++rank) {
    cluster.ranks.push_back({.host = std::to_string(rank / per_host),
                             .memory_pool = rank,
                             .speed_pool = rank,
                             .memory = free_memory,
                             .speed = {3e12, 650e12}});
  }
  return cluster;
}

Cluster two_cores(Link between) {
  Cluster cluster = gpus(2, 1, 16 * kGiB, between);
  cluster.gpu = false;
  for (ClusterRank& rank : cluster.ranks) rank.speed = {8e9, 32e9};
  return cluster;
}

Deployment deploy(ModelSpec model, const Cluster& cluster, const EngineOptions& with = {}) {
  model.context = 32768;
  return deployment_of(with, model, cluster.gpu, DType::kBFloat16, DType::kBFloat16);
}

struct Choice : Candidate {
  std::string flags;
  std::string reason;
};

Choice choose(const ModelSpec& model, const Cluster& cluster, Goal goal) {
  const Deployment deployment = deploy(model, cluster);
  const std::vector<Candidate> all = candidates_for(cluster, deployment, {});
  const Candidate& best = best_of(all, deployment, goal);
  return {best, best.parallelism().flags(), reason_for(best, all, cluster, {}, goal)};
}

Prediction predicted(const ModelSpec& model, const Cluster& cluster, const Parallelism& ways,
                     const Workload& workload = {}) {
  const Deployment deployment = deploy(model, cluster);
  return predict(cluster, deployment, fit_into(cluster, deployment, ways), workload);
}

TEST(Footprint, CountsThePublishedSizes) {
  const Cluster cluster = gpus(1, 1, kGiB);
  EXPECT_NEAR(model_bytes(deploy(kHalfB, cluster)), 2 * 494e6, 2e6);
  EXPECT_NEAR(model_bytes(deploy(k7B, cluster)), 2 * 7.616e9, 1e7);
  // 671 billion values, of which the two tables take two bytes each.
  EXPECT_NEAR(model_bytes(deploy(deepseek_v3(), cluster)), 671.03e9 + 2 * 129280 * 7168.0, 5e8);
}

TEST(Fit, OnlyDpAttentionAndStagesDivideALatentCache) {
  const Cluster cluster = gpus(2, 8, 72 * kGiB);
  const Deployment deployment = deploy(deepseek_v3(), cluster);
  const auto held = [&](const Parallelism& ways) {
    return fit_into(cluster, deployment, ways).cache_tokens * ways.dp_groups();
  };
  EXPECT_GT(held({8, 2}), 1.8 * held({16}));
  EXPECT_GT(held({16, 1, 16, true, true}), 8 * held({16}));
}

TEST(Fit, ShardsFollowMemoryOnlyWhereEqualOnesCannotFit) {
  Cluster cluster = gpus(2, 1, 24 * kGiB);
  cluster.ranks[1].memory = 12 * kGiB;
  for (const Parallelism& ways : {Parallelism{2}, Parallelism{1, 2}}) {
    EXPECT_TRUE(fit_into(cluster, deploy(k7B, cluster), ways).ratios.empty());
    const Fit fit = fit_into(cluster, deploy(k14B, cluster), ways);
    EXPECT_GE(fit.context, 8192);
    EXPECT_NEAR(1.0 * fit.memory[0].need.weights / fit.memory[1].need.weights, 2.1, 0.2);
    for (const RankMemory& memory : fit.memory) EXPECT_LE(memory.need.total(), memory.free_memory);
  }
}

TEST(Prediction, AStreamCostsItsWeightsAndTwoAllReducesALayer) {
  const Cluster cluster = two_cores(kFarAway);
  const Cost alone = predicted(kHalfB, cluster, {}).next_token;
  EXPECT_NEAR(alone.compute, 988e6 / 8e9, 0.005);
  EXPECT_EQ(alone.network, 0);
  const Cost shared = predicted(kHalfB, cluster, {2}).next_token;
  EXPECT_NEAR(shared.compute, alone.compute / 2, 0.001);
  EXPECT_NEAR(shared.network, 51 * 5e-3, 0.002);
  const Cost staged = predicted(kHalfB, cluster, {1, 2}).next_token;
  EXPECT_NEAR(staged.compute, alone.compute, 1e-6);
  EXPECT_NEAR(staged.network, 2 * 5e-3, 1e-4);
}

TEST(Prediction, ABurstHelpsOnlyAMessageThatFollowsALongEnoughPause) {
  const auto saved = [](double rate, const Parallelism& ways) {
    const auto network = [&](double burst) {
      return predicted(kHalfB, two_cores({0, rate, burst}), ways).next_token.network;
    };
    return network(0) - network(3000);
  };
  EXPECT_NEAR(saved(118e3, {1, 2}), 3000 / 118e3, 1e-6);
  // Each of 49 all-reduces has 1,792 bytes, and the last gather a Proposal.
  EXPECT_NEAR(saved(11.8e6, {2}), (49 * 1792 + sizeof(Proposal)) / 11.8e6, 1e-6);
  // Here the limiter has no time to fill, and gives back only the time spent computing.
  EXPECT_NEAR(saved(118e3, {2}), predicted(kHalfB, two_cores(kGigabit), {2}).next_token.compute,
              0.002);
}

TEST(Prediction, StagesOverlapOnALongPromptAndOnManyRequests) {
  const Cluster cluster = gpus(2, 1, 72 * kGiB);
  const Workload load{.input_len = 16000, .output_len = 100, .batch_size = 32};
  const Prediction alone = predicted(k7B, cluster, {}, load);
  const Prediction staged = predicted(k7B, cluster, {1, 2}, load);
  EXPECT_NEAR(alone.first_token.total() / staged.first_token.total(), 1.7, 0.2);
  EXPECT_NEAR(alone.batch_token.total() / staged.batch_token.total(), 1.85, 0.15);
  EXPECT_DOUBLE_EQ(predicted(k7B, cluster, {}).batch_token.total(),
                   2 * predicted(k7B, cluster, {1, 1, 2}).batch_token.total());
}

TEST(Prediction, OneTokenReadsOnlyItsExperts) {
  Cluster cluster = gpus(1, 1, 1000 * kGiB);
  cluster.ranks[0].speed = {1e9, 650e12};
  // Of its 671 billion weights, 37 billion work on each token.
  EXPECT_NEAR(predicted(deepseek_v3(), cluster, {}).next_token.total(), 37.5, 1);
}

TEST(Planner, SharesLayersOnlyOverALinkThatIsFastEnough) {
  EXPECT_EQ(choose(kHalfB, two_cores(kGigabit), Goal::kLatency).flags, "-tp 2");
  EXPECT_EQ(choose(k7B, gpus(1, 2, 72 * kGiB), Goal::kLatency).flags, "-tp 2");
  EXPECT_EQ(choose(k7B, gpus(2, 1, 72 * kGiB, {100e-6, 1e9}), Goal::kLatency).flags, "-tp 1");
  for (const Link slow : {kMegabit, kFarAway}) {
    const Choice choice = choose(kHalfB, two_cores(slow), Goal::kLatency);
    EXPECT_EQ(choice.flags, "-tp 1");
    EXPECT_THAT(choice.reason, AllOf(HasSubstr("1 of 2 ranks idle"), HasSubstr(describe(slow)),
                                     HasSubstr("a second machine would not help")));
    EXPECT_EQ(choose(kHalfB, two_cores(slow), Goal::kThroughput).flags, "-tp 1 -dp 2");
  }
}

TEST(Planner, ALongPromptStopsLayersBeingSharedOverEthernet) {
  Cluster cluster = gpus(2, 1, 23 * kGiB, {100e-6, 9e9 / 8});
  for (ClusterRank& rank : cluster.ranks) rank.speed = {900e9, 140e12};
  const Deployment deployment = deploy(k7B, cluster);
  const auto choice = [&](const Workload& workload) {
    const std::vector<Candidate> all = candidates_for(cluster, deployment, workload);
    return best_of(all, deployment, Goal::kLatency).parallelism().flags();
  };
  EXPECT_EQ(choice({128, 256}), "-tp 2");
  EXPECT_EQ(choice({2048, 16}), "-tp 1 -pp 2");
}

TEST(Planner, CutsAWorkloadToTheContext) {
  const Deployment deployment = deploy(kHalfB, two_cores(kGigabit), {.max_model_len = 1000});
  const auto cut = [&](const Workload& expected) {
    const Workload workload = within_context(expected, deployment);
    return std::pair<int, int>(workload.input_len, workload.output_len);
  };
  EXPECT_EQ(cut({990, 10}), std::pair(990, 10));
  EXPECT_EQ(cut({2048, 256}), std::pair(744, 256));
  EXPECT_EQ(cut({20, 5000}), std::pair(20, 500));
  EXPECT_EQ(cut({0, 0}), std::pair(1, 1));
}

TEST(Planner, HostsThatShareOneMachinesMemoryGainNothingInDecode) {
  Cluster cluster = two_cores(kGigabit);
  for (ClusterRank& rank : cluster.ranks) rank.speed = {8e9, 1e12, 16e9};
  EXPECT_EQ(choose(kHalfB, cluster, Goal::kLatency).flags, "-tp 1");
}

TEST(Planner, CrossesASlowLinkWithStagesWhenItMust) {
  EXPECT_EQ(choose(k14B, gpus(2, 1, 20 * kGiB, kFarAway), Goal::kLatency).flags, "-tp 1 -pp 2");
  EXPECT_EQ(choose(deepseek_v3(), gpus(2, 8, 72 * kGiB, kGigabit), Goal::kLatency).flags,
            "-tp 8 -pp 2");
}

TEST(Planner, RanksThatShareCoresAreBetterAsOne) {
  Cluster cluster = two_cores({});
  cluster.ranks[1] = cluster.ranks[0];
  for (const Goal goal : {Goal::kLatency, Goal::kThroughput}) {
    const Choice choice = choose(kHalfB, cluster, goal);
    EXPECT_EQ(choice.flags, "-tp 1");
    EXPECT_THAT(choice.reason, HasSubstr("share the same cores"));
    EXPECT_NEAR(choice.prediction.next_token.total(), 988e6 / 16e9, 0.003);
  }
}

TEST(Planner, AUsefulContextComesBeforeSpeed) {
  const Cluster cluster = gpus(2, 1, 15.2 * kGiB, kFarAway);
  const Fit alone = fit_into(cluster, deploy(k7B, cluster), {});
  ASSERT_TRUE(alone.fits && alone.context < 8192) << alone.context;
  EXPECT_EQ(choose(k7B, cluster, Goal::kLatency).flags, "-tp 1 -pp 2");
}

TEST(Planner, NoiseDoesNotFlipTheChoice) {
  std::mt19937 random(1);
  const auto shake = [&](double& value, double by) {
    value *= std::pow(by, std::uniform_real_distribution(-1.0, 1.0)(random));
  };
  // Under the first two, one rank and two stages are within a few percent of each other.
  for (const Link link :
       {Link{2.5e-3, 118e6}, Link{4e-3, 118e6}, kGigabit, kMegabit, Link{30e-6, 1.2e9}}) {
    for (const Goal goal : {Goal::kLatency, Goal::kThroughput}) {
      const std::string steady = choose(kHalfB, two_cores(link), goal).flags;
      for (int run = 0; run < 40; ++run) {
        Cluster cluster = two_cores(link);
        for (ClusterRank& rank : cluster.ranks) {
          shake(rank.speed.bandwidth, 1.15);
          shake(rank.speed.flop_rate, 1.15);
          shake(rank.speed.lone_bandwidth, 1.15);
        }
        shake(cluster.between_hosts.latency, 1.3);
        shake(cluster.between_hosts.rate, 1.3);
        ASSERT_EQ(choose(kHalfB, coarsened(cluster), goal).flags, steady) << describe(link);
      }
    }
  }
}

TEST(Planner, ASecondMachineIsNeverPredictedToBeSlower) {
  std::mt19937 random(2);
  const auto between = [&](double low, double high) {
    return low * std::pow(high / low, std::uniform_real_distribution()(random));
  };
  for (int run = 0; run < 30; ++run) {
    const int per_host = 1 + run % 4;
    const Link link{between(1e-6, 1e-2), between(1e5, 1e11)};
    for (const Goal goal : {Goal::kLatency, Goal::kThroughput}) {
      EXPECT_LE(choose(k7B, gpus(2, per_host, 40 * kGiB, link), goal).cost(goal).total(),
                choose(k7B, gpus(1, per_host, 40 * kGiB), goal).cost(goal).total());
    }
  }
}

TEST(Advice, NamesNoOptionThatCannotHelp) {
  const auto refusal = [](uint64_t weights) -> std::string {
    try {
      refuse_for_memory({{weights * kGiB, 2 * kGiB, kGiB}, 22 * kGiB}, true, false, "add ranks");
    } catch (const Error& error) {
      return error.what();
    }
  };
  EXPECT_THAT(refusal(68), testing::EndsWith("; add ranks"));
  EXPECT_THAT(refusal(20), HasSubstr("lower --max-num-seqs"));
}

TEST(Advice, NamesWhatWouldFit) {
  const auto advice = [](const Cluster& cluster, const Parallelism& ways,
                         const EngineOptions& with) {
    const Deployment deployment = deploy(k14B, cluster, with);
    const Fit fit = fit_into(cluster, deployment, ways);
    EXPECT_FALSE(fit.fits);
    return what_would_fit(fit, cluster, deployment);
  };
  EXPECT_EQ(advice(gpus(1, 2, 20 * kGiB), {1, 1, 2}, {}), R"("-tp 2" or "-tp 1 -pp 2" would fit)");
  EXPECT_THAT(advice(gpus(1, 2, 8 * kGiB), {2}, {}), testing::StartsWith("4 ranks with this much"));
  EXPECT_THAT(advice(gpus(1, 1, 30 * kGiB), {}, {.max_model_len = 32768}),
              AllOf(HasSubstr("a context of "), HasSubstr("2 ranks")));
  EXPECT_THAT(advice(gpus(1, 1, 1000), {}, {}), HasSubstr("larger ones"));
}

Candidate as_tensor_parallel(const Cluster& cluster, const Deployment& deployment,
                             const Workload& workload = {}) {
  const Fit fit = fit_into(cluster, deployment, {.tensor = cluster.size()});
  return {fit, predict(cluster, deployment, fit, workload)};
}

Deployment drafted_7b(const Cluster& cluster) {
  Deployment deployment = deploy(k7B, cluster, {.speculate = Speculation::kDraftModel});
  deployment.draft_model = draft_model_cost(kHalfB, DType::kBFloat16, deployment);
  return deployment;
}

TEST(Planner, DraftsGainMoreOnASlowerLinkAndNothingInAFullBatch) {
  double nearer_gain = 1;
  for (const Link link : {kGigabit, kFarAway}) {
    const Cluster cluster = two_cores(link);
    const Candidate plain = as_tensor_parallel(cluster, deploy(k7B, cluster));
    const Candidate drafted = as_tensor_parallel(cluster, drafted_7b(cluster));
    const double gain = plain.prediction.next_token.total() / drafted.prediction.next_token.total();
    EXPECT_GT(gain, nearer_gain);
    EXPECT_LT(gain, 1 / (1 - 0.7));
    EXPECT_GT(drafted.prediction.drafts, 0);
    EXPECT_NEAR(drafted.prediction.batch_token.total() / plain.prediction.batch_token.total(), 1,
                0.02);
    EXPECT_NEAR(drafted.fit.memory[0].need.weights - plain.fit.memory[0].need.weights, 988e6, 1e6);
    EXPECT_EQ(drafted.fit.memory[1].need.weights, plain.fit.memory[1].need.weights);
    nearer_gain = gain;
  }
}

TEST(Planner, Int8CutsTheNetworksTimeOnlyBetweenHosts) {
  const auto ratio_on = [](const Cluster& cluster) {
    const auto seconds = [&](WireDtype wire) {
      const Deployment deployment = deploy(k7B, cluster, {.wire_dtype = wire});
      return as_tensor_parallel(cluster, deployment, {2048, 1}).prediction.first_token.network;
    };
    return seconds(WireDtype::kInt8) / seconds(WireDtype::kAuto);
  };
  EXPECT_NEAR(ratio_on(gpus(2, 1, 80 * kGiB, kGigabit)), 34.0 / 64, 0.01);
  EXPECT_EQ(ratio_on(gpus(1, 2, 80 * kGiB)), 1);
}

TEST(Planner, SuggestsOnlyOptionsThatAreUnsetAndWouldHelp) {
  const auto options = [](const Cluster& cluster, const Deployment& deployment, Workload workload) {
    std::vector<std::string> names;
    for (const Suggestion& one :
         what_would_help(as_tensor_parallel(cluster, deployment, workload), true, cluster,
                         deployment, workload, Goal::kLatency)) {
      names.push_back(one.option);
    }
    return names;
  };
  using testing::Contains;
  using testing::Not;
  const Cluster far = two_cores(kFarAway);
  EXPECT_THAT(options(far, deploy(k7B, far), {}),
              AllOf(Contains("--speculate MODEL"), Not(Contains("--wire-dtype int8"))));
  EXPECT_THAT(options(far, drafted_7b(far), {}), Not(Contains("--speculate MODEL")));
  const Cluster narrow = gpus(2, 1, 80 * kGiB, kGigabit);
  EXPECT_THAT(options(narrow, deploy(k7B, narrow), {4096, 8}),
              testing::ElementsAre("--wire-dtype int8"));
  const Cluster large = gpus(2, 8, 75 * kGiB);
  EXPECT_THAT(options(large, deploy(deepseek_v3(), large), {}),
              testing::ElementsAre("--speculate mtp"));
}

}  // namespace
}  // namespace tandem
