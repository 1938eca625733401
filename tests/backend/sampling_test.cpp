#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <set>

#include "kernels/common/sampling_math.hpp"
#include "tests/backend/ops.hpp"
#include "tests/backend/sampler.hpp"

namespace tandem::test {
namespace {

using Cuts = std::vector<int64_t>;
using testing::ElementsAre;

Grid row_of(const std::vector<double>& values) {
  Grid row(1, std::ssize(values));
  row.values = values;
  return rounded_to(DType::kFloat32, row);
}

Grid logits_for(std::vector<double> probabilities) {
  for (double& value : probabilities) value = std::log(value);
  return row_of(probabilities);
}

/// The whole row and, if the settings allow it, shards.
std::vector<Cuts> splits(const SamplingSettings& settings, const Cuts& cuts) {
  if (settings.needs_whole_row()) return {Cuts{}};
  return {Cuts{}, cuts};
}

std::string describe_draw(const SamplingSettings& settings, const Cuts& cuts) {
  return fmt::format("temperature {}, top-k {}, top-p {}, min-p {}, {} shards",
                     settings.temperature, settings.top_k, settings.top_p, settings.min_p,
                     cuts.size() + 1);
}

void expect_logprobs(const SampledToken& token, const Grid& logits, int top_count) {
  const Bounded expected = reference::log_softmax(logits);
  ASSERT_EQ(token.finite, 1);
  EXPECT_NEAR(token.logprob, expected.value.at(0, token.id), expected.error.at(0, token.id));
  ASSERT_EQ(token.top_count, top_count);
  const std::vector<int32_t> ids = reference::ranking(logits.values);
  for (int i = 0; i < top_count; ++i) {
    EXPECT_EQ(token.top[i].id, ids[i]) << "in place " << i;
    EXPECT_NEAR(token.top[i].value, expected.value.at(0, ids[i]), expected.error.at(0, ids[i]));
  }
}

TEST_P(Ops, DrawsTheReferenceTokenUnderEveryFilter) {
  const std::vector<SamplingSettings> all_settings{
      {},
      {.top_k = 5},  // greedy ignores filters
      {.seed = 1, .temperature = 1},
      {.seed = 2, .temperature = 0.3F},
      {.seed = 3, .temperature = 2, .top_k = 1},
      {.seed = 4, .temperature = 2, .top_k = 7},
      {.seed = 5, .temperature = 2, .top_k = kMaxCandidates},
      {.seed = 6, .temperature = 2, .top_k = kMaxCandidates + 1},
      {.seed = 7, .temperature = 2, .top_k = 5000},
      {.seed = 8, .temperature = 1, .top_p = 0.3F},
      {.seed = 9, .temperature = 1, .top_p = 1e-9F},
      {.seed = 10, .temperature = 1, .min_p = 0.2F},
      {.seed = 11, .temperature = 0.7F, .top_p = 0.8F, .top_k = 20},
      {.seed = 12, .temperature = 1.5F, .top_p = 0.9F, .min_p = 0.5F, .top_k = 40},
      {.seed = ~uint64_t{0}, .temperature = 1, .top_p = 0.6F, .min_p = 0.05F, .top_k = 300}};
  Sampler sampler(device(), 1031);
  for (const SamplingSettings& settings : all_settings) {
    const Grid logits = random(1, 1031, DType::kFloat32);
    for (const Cuts& cuts : splits(settings, {5, 700})) {
      const std::vector<SampledToken> tokens = sampler.draw(logits, settings, 7, cuts);
      for (int position = 0; position < 7; ++position) {
        ASSERT_EQ(tokens[position].id, reference::sample(logits, settings, position))
            << describe_draw(settings, cuts);
      }
      expect_logprobs(tokens[0], logits, 0);
    }
  }
}

TEST_P(Ops, SamplesAVocabularyOfRealSize) {
  constexpr int kVocab = 151'936;
  Sampler sampler(device(), kVocab);
  const Grid logits = random(1, kVocab, DType::kFloat32, 3);
  for (const int top_k : {0, 20}) {
    const SamplingSettings settings{
        .seed = 7, .temperature = 0.7F, .top_p = 0.8F, .top_k = top_k, .top_logprobs = 3};
    const Cuts cuts = splits(settings, {kVocab / 2}).back();
    const SampledToken token = sampler.draw(logits, settings, 1, cuts)[0];
    ASSERT_EQ(token.id, reference::sample(logits, settings, 0)) << describe_draw(settings, cuts);
    expect_logprobs(token, logits, 3);
  }
}

TEST_P(Ops, FiltersKeepExactlyTheirTokens) {
  struct Case {
    SamplingSettings settings;
    std::set<int32_t> kept;
  };
  const Grid logits = logits_for({0.09, 0.15, 0.3, 0.11, 0.15, 0.2});
  const std::vector<Case> cases{
      {{.temperature = 1, .top_k = 2}, {2, 5}},
      {{.temperature = 1, .top_k = 3}, {1, 2, 4, 5}},  // the tie is kept
      {{.temperature = 1, .top_p = 0.49F}, {2, 5}},
      {{.temperature = 1, .top_p = 0.51F}, {1, 2, 4, 5}},
      {{.temperature = 1, .min_p = 0.35F}, {1, 2, 3, 4, 5}},
      {{.temperature = 1, .min_p = 1}, {2}},
      {{.temperature = 1, .top_p = 0.55F, .top_k = 2}, {2}},  // of the mass that top-k left
      {{.temperature = 1, .top_p = 0.55F, .min_p = 0.6F, .top_k = 6}, {2, 5}},  // before min-p
      {{.temperature = 0.5F, .min_p = 0.35F}, {2, 5}}};                         // after temperature
  Sampler sampler(device(), 6);
  for (const Case& one : cases) {
    for (const Cuts& cuts : splits(one.settings, {2, 5})) {
      std::set<int32_t> drawn;
      for (const SampledToken& token : sampler.draw(logits, one.settings, 48, cuts)) {
        drawn.insert(token.id);
      }
      EXPECT_EQ(drawn, one.kept) << describe_draw(one.settings, cuts);
    }
  }
}

// The nucleus holds hundreds of tokens, far more than a proposal does.
TEST_P(Ops, TopPIsExactOverShardsFromAFewContenders) {
  constexpr int kDraws = 24;
  const Grid logits = random(1, 2000, DType::kFloat32, 0.5);
  Sampler sampler(device(), 2000);
  for (const float top_p : {0.02F, 0.5F, 0.95F}) {
    const SamplingSettings settings{.seed = 5, .temperature = 1, .top_p = top_p};
    const std::vector<SampledToken> tokens = sampler.draw(logits, settings, kDraws, {1, 1, 1300});
    for (int position = 0; position < kDraws; ++position) {
      EXPECT_EQ(tokens[position].id, reference::sample(logits, settings, position)) << top_p;
    }
    for (const Proposal& proposal : sampler.proposals()) EXPECT_LT(proposal.candidate_count, 20);
  }
}

TEST_P(Ops, ProposesContendersUpToItsCapacity) {
  const SamplingSettings settings{.seed = 5, .temperature = 1, .top_p = 0.5F};
  for (const int count : {3, kMaxCandidates + 5}) {
    // The higher its score, the later a token is drawn. So each one of the first shard contends.
    Grid logits(1, count + 1);
    for (int id = 0; id < count; ++id) {
      logits.at(0, id) = -0.5F * gumbel(noise_bits(draw_key(settings.seed, 0), id));
    }
    std::vector<int32_t> order = reference::ranking(logits.slice_cols({0, count}).values);
    std::ranges::reverse(order);
    order.resize(std::min(count, kMaxCandidates));
    Sampler sampler(device(), count + 1);
    sampler.draw(logits, settings, 1, {count});
    const Proposal& proposal = sampler.proposals()[0];
    EXPECT_EQ(std::vector(proposal.ids, proposal.ids + proposal.candidate_count), order);
  }
}

TEST_P(Ops, DrawsInProportionToProbability) {
  const std::vector probabilities{0.05, 0.3, 0.02, 0.2, 0.08, 0.1, 0.15, 0.1};
  constexpr int kSeeds = 4;
  constexpr int kPositions = 500;
  constexpr double kLimit = 24.32;  // the 99.9th percentile with 7 degrees of freedom
  Sampler sampler(device(), 8);
  std::vector<int> counts(8);
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    const SamplingSettings settings{.seed = seed, .temperature = 1};
    for (const auto& token : sampler.draw(logits_for(probabilities), settings, kPositions, {3})) {
      ++counts.at(token.id);
    }
  }
  double chi_square = 0;
  for (int id = 0; id < 8; ++id) {
    const double expected = probabilities[id] * kSeeds * kPositions;
    chi_square += std::pow(counts[id] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, kLimit);
}

TEST_P(Ops, BreaksTiesTowardsTheLowestId) {
  Grid logits(1, 700, -1);
  for (int id = 690; id > 100; id -= 20) logits.at(0, id) = id % 40 == 10 ? 0.0 : -0.0;
  Sampler sampler(device(), 700);
  for (const Cuts& cuts : {Cuts{}, Cuts{120, 400}, Cuts{0, 300, 300, 700}}) {
    const SampledToken token = sampler.draw(logits, {.top_logprobs = kMaxTopLogprobs}, 1, cuts)[0];
    ASSERT_EQ(token.id, 110);
    expect_logprobs(token, logits, kMaxTopLogprobs);
  }
}

TEST_P(Ops, ProposesTiesUpToItsCapacity) {
  Grid logits(1, 600, 1);
  logits.at(0, 299) = 2;
  logits.at(0, 310) = logits.at(0, 320) = logits.at(0, 330) = logits.at(0, 599) = 3;
  Sampler sampler(device(), 600);
  sampler.draw(logits, {.temperature = 1, .top_k = 3}, 1, {300});
  const auto candidates = [&](int shard) {
    const Proposal& proposal = sampler.proposals()[shard];
    return std::vector(proposal.ids, proposal.ids + proposal.candidate_count);
  };
  std::vector<int32_t> lowest(kMaxCandidates);
  std::iota(lowest.begin(), lowest.end(), 0);
  lowest.back() = 299;
  EXPECT_THAT(candidates(0), testing::UnorderedElementsAreArray(lowest));
  EXPECT_THAT(candidates(1), testing::UnorderedElementsAre(310, 320, 330, 599));
}

TEST_P(Ops, ReportsLogprobsBeforeTemperature) {
  for (const int vocab : {1, 7, 2053}) {
    Sampler sampler(device(), vocab);
    const Grid logits = random(1, vocab, DType::kFloat32, 60);  // exp would overflow on these
    const SamplingSettings settings{.seed = 3, .temperature = 50, .top_k = 9, .top_logprobs = 11};
    for (const Cuts& cuts : {Cuts{}, Cuts{0, vocab / 3, vocab}}) {
      const SampledToken token = sampler.draw(logits, settings, 1, cuts)[0];
      ASSERT_EQ(token.id, reference::sample(logits, settings, 0));
      expect_logprobs(token, logits, std::min(vocab, 11));
    }
  }
}

TEST_P(Ops, ListsAnyNumberOfLogprobsUpToItsCapacity) {
  for (const int vocab : {90, 600}) {  // on a GPU, one slice and two
    Sampler sampler(device(), vocab);
    const Grid logits = random(1, vocab, DType::kFloat32);
    for (const int wanted : {0, 1, 2, kMaxTopLogprobs - 1, kMaxTopLogprobs, kMaxTopLogprobs + 1}) {
      for (const Cuts& cuts : {Cuts{}, Cuts{40}}) {
        expect_logprobs(sampler.draw(logits, {.top_logprobs = wanted}, 1, cuts)[0], logits,
                        std::min(wanted, kMaxTopLogprobs));
        EXPECT_LE(sampler.proposals()[0].top_count, kMaxTopLogprobs);
      }
    }
  }
}

TEST_P(Ops, AShardThatLacksOneTokenStillProposesItsTopK) {
  Sampler sampler(device(), 4);
  sampler.draw(row_of({1, 2, 3, 4}), {.temperature = 1, .top_k = 2}, 1, {3});
  EXPECT_EQ(sampler.proposals()[0].candidate_count, 2);
}

TEST_P(Ops, SurvivesATemperatureThatOverflowsScores) {
  Sampler sampler(device(), 4);
  for (const int top_k : {0, 2}) {
    const SamplingSettings settings{
        .temperature = 1e-37F, .top_p = 0.9F, .min_p = 0.1F, .top_k = top_k};
    for (const Cuts& cuts : splits(settings, {1, 3})) {
      EXPECT_EQ(sampler.draw(row_of({-90, 3, 80, -2}), settings, 1, cuts)[0].id, 2);
    }
  }
}

TEST_P(Ops, PenalisesEachSlotsOwnHistory) {
  constexpr int kVocab = 23;
  const std::vector<SamplingSettings> settings{
      {.repetition_penalty = 1.8F},
      {.seed = 5, .temperature = 0.4F, .top_k = 6, .presence_penalty = 1.5F},
      {.frequency_penalty = 0.35F},
      {}};  // its history stays garbage, and must not count
  const std::vector<int32_t> slots{2, 0, 3, 1};
  Sampler sampler(device(), kVocab);
  // The second request finds the first one's history in its slots.
  for (const Cuts& cuts : {Cuts{}, Cuts{4, 15}}) {
    const Grid logits = random(4, kVocab, DType::kFloat32);
    std::vector<Chunk> chunks(4);
    std::vector<reference::History> histories(4);
    for (int i = 0; i < 4; ++i) {
      const std::vector<int32_t> best = reference::ranking(logits.slice_rows({i, i + 1}).values);
      histories[i].prompt = {best[0], best[2], best[0], best[5]};
      chunks[i] = {.slot = slots[i],
                   .tokens = {best[0], best[2], best[0]},
                   .prompt_tokens = 4,
                   .sampling = settings[i]};
    }
    sampler.step(chunks, Grid(0, kVocab), cuts);

    for (int position = 3; position < 15; ++position) {
      for (int i = 0; i < 4; ++i) {
        chunks[i].start = position;
        chunks[i].tokens = {position == 3 ? histories[i].prompt.back() : kLastOutput};
        chunks[i].logit_rows = {0};
      }
      const std::vector<SampledToken> tokens = sampler.step(chunks, logits, cuts);
      for (int i = 0; i < 4; ++i) {
        const Grid row = logits.slice_rows({i, i + 1});
        ASSERT_EQ(tokens[i].id, reference::sample(row, settings[i], position, histories[i]))
            << "sequence " << i << " at position " << position;
        expect_logprobs(tokens[i], row, 0);
        histories[i].output.push_back(tokens[i].id);
      }
    }
  }
}

TEST_P(Ops, RebuildsHistoryWhenASequenceIsRecomputed) {
  // Id 0 is in the prompt alone, id 1 was output three times and id 2 twice: 2, 1.5 and 2.25
  // remain.
  const Chunk chunk{.slot = 1,
                    .tokens = {0, 0, 1, 1, 2, 1, 2, 1},
                    .prompt_tokens = 3,
                    .logit_rows = {7},
                    .sampling = {.frequency_penalty = 1}};
  Sampler sampler(device(), 5000);
  Grid logits(1, 5000);
  logits.paste(0, 0, row_of({2, 4.5, 4.25}));
  EXPECT_EQ(sampler.step({chunk}, logits)[0].id, 2);
  EXPECT_EQ(sampler.step({chunk}, logits)[0].id, 2);
  logits.at(0, 4999) = 3;  // the clearing reaches the end of the row
  EXPECT_EQ(sampler.step({chunk}, logits)[0].id, 4999);
}

TEST_P(Ops, PenalisesTokensThatThePrefixCacheSkipped) {
  // Id 0 is in the prompt alone and id 1 was output 40 times: 2 and 1.5 remain.
  Chunk chunk{.slot = 2,
              .start = 48,
              .tokens = {7},
              .prompt_tokens = 8,
              .logit_rows = {0},
              .sampling = {.frequency_penalty = 1},
              .skipped = std::vector(8, 0)};
  chunk.skipped.resize(48, 1);
  Sampler sampler(device(), 9);
  Grid logits(1, 9);
  logits.paste(0, 0, row_of({2, 41.5}));
  EXPECT_EQ(sampler.step({chunk}, logits)[0].id, 0);
  logits.at(0, 1) = 42.5;
  EXPECT_EQ(sampler.step({chunk}, logits)[0].id, 1);
}

TEST_P(Ops, BiasesChangeTheDrawButNotTheLogprobs) {
  const Grid row = random(1, 700, DType::kFloat32);
  const std::vector<int32_t> best = reference::ranking(row.values);
  Grid logits(2, 700);
  logits.paste(0, 0, row);
  logits.paste(1, 0, row);
  Sampler sampler(device(), 700);
  for (const Cuts& cuts : {Cuts{}, Cuts{100, 433}}) {
    const std::vector<SampledToken> tokens = sampler.step(
        {{.tokens = {1}, .logit_rows = {0}, .biases = {{best[0], kBanned}, {best[1], -100}}},
         {.slot = 1,
          .tokens = {1},
          .logit_rows = {0},
          .sampling = {.temperature = 1, .top_k = 5},
          .biases = {{best[699], 100}}}},
        logits, cuts);
    EXPECT_EQ(tokens[0].id, best[2]);
    EXPECT_EQ(tokens[1].id, best[699]);
    expect_logprobs(tokens[1], row, 0);
  }
}

TEST_P(Ops, ARowIsScoredOrDrawnFromWhatItsMaskAllows) {
  constexpr int kVocab = 700;
  const Grid row = random(1, kVocab, DType::kFloat32);
  const std::vector<int32_t> best = reference::ranking(row.values);
  Grid logits(5, kVocab);
  for (int index = 0; index < 5; ++index) logits.paste(index, 0, row);
  std::vector<uint32_t> masks(2 * mask_words(kVocab));
  const auto allow = [&](int mask, int id) {
    masks[mask * mask_words(kVocab) + id / 32] |= 1U << id % 32;
  };
  for (int place = 300; place < kVocab; ++place) allow(0, best[place]);
  allow(1, kVocab - 1);
  Sampler sampler(device(), kVocab);
  sampler.restrict_to({0, best[699], kSampled, kFirstMask, kFirstMask - 1}, masks);
  for (const Cuts& cuts : {Cuts{}, Cuts{100, 433}}) {
    const std::vector<SampledToken> tokens = sampler.step(
        {{.tokens = {1, 2, 3, 4}, .logit_rows = {0, 1, 2, 3}, .biases = {{best[0], 100}}},
         {.slot = 1, .tokens = {1}, .logit_rows = {0}, .sampling = {.temperature = 1, .top_k = 5}}},
        logits, cuts);
    const int32_t expected[] = {0, best[699], best[0], best[300], kVocab - 1};
    for (int index = 0; index < 5; ++index) {
      EXPECT_EQ(tokens[index].id, expected[index]);
      expect_logprobs(tokens[index], row, 0);
    }
  }
}

TEST_P(Ops, RemembersOnlyTheOutputOfALastRow) {
  Grid logits(4, 9);
  for (int row = 0; row < 4; ++row) logits.at(row, row + 5) = 1;
  Sampler sampler(device(), 9);
  const std::vector<SampledToken> tokens =
      sampler.step({{.slot = 3, .tokens = {1, 2, 3}, .logit_rows = {0, 2}},
                    {.slot = 2, .tokens = {1, 2}},
                    {.slot = 1, .tokens = {1, 2}, .logit_rows = {0}},
                    {.slot = 0, .start = 8, .tokens = {4}, .logit_rows = {0}}},
                   logits, {6});
  for (int row = 0; row < 4; ++row) EXPECT_EQ(tokens[row].id, row + 5);
  EXPECT_THAT(sampler.last_outputs(), ElementsAre(8, -1, -1, 6));
}

TEST_P(Ops, FlagsOnlyTheRowThatIsNotFinite) {
  Sampler sampler(device(), 1031);
  const SamplingSettings filtered{.temperature = 1, .top_p = 0.5F, .top_k = 4, .top_logprobs = 2};
  for (const double bad : {NAN, INFINITY, -INFINITY}) {
    for (const SamplingSettings& settings :
         {SamplingSettings{}, filtered, {.temperature = 1, .top_p = 0.5F}}) {
      for (const Cuts& cuts : splits(settings, {5, 700})) {
        Grid logits = random(3, 1031, DType::kFloat32);
        logits.at(0, 1030) = bad;
        logits.paste(2, 0, Grid(1, 1031, bad));
        const std::vector<SampledToken> tokens = sampler.step(
            {{.tokens = {0, 0, 0}, .logit_rows = {0, 1, 2}, .sampling = settings}}, logits, cuts);
        EXPECT_THAT((std::array{tokens[0].finite, tokens[1].finite, tokens[2].finite}),
                    ElementsAre(0, 1, 0));
        EXPECT_THAT((std::array{tokens[0].id, tokens[1].id, tokens[2].id}),
                    ElementsAre(0, reference::sample(logits.slice_rows({1, 2}), settings, 1), 0));
        // The next step, already queued, embeds this.
        EXPECT_EQ(sampler.last_outputs()[0], 0);
      }
    }
  }
}

TEST_P(Ops, KeepsEveryTieOfAWholeRow) {
  // More ties at the k-th score than a proposal holds, all in one part of the row.
  Grid logits(1, 1031, -9);
  for (int id = 10; id < 10 + 3 * kMaxCandidates; ++id) logits.at(0, id) = 1;
  logits.at(0, 900) = 2;
  const SamplingSettings settings{.seed = 3, .temperature = 1, .top_k = 2};
  const std::vector<SampledToken> tokens = Sampler(device(), 1031).draw(logits, settings, 8, {});
  for (int position = 0; position < 8; ++position) {
    EXPECT_EQ(tokens[position].id, reference::sample(logits, settings, position));
  }
}

}  // namespace
}  // namespace tandem::test
