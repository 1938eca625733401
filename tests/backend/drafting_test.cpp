// The ops that keep speculation's books on the device.

#include <cmath>
#include <numeric>

#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

using testing::ElementsAre;
using Ids = std::vector<int32_t>;

/// Two slots, whose texts and histories start as garbage.
class Books {
 public:
  static constexpr int kVocab = 40;
  static constexpr int kStride = 640;

  explicit Books(Device& device)
      : device_(device),
        state_{.last_output = device.put(Ids(2)),
               .history = static_cast<uint32_t*>(device.poisoned(sizeof(uint32_t) * 2 * kVocab)),
               .vocab_size = kVocab,
               .drafting = device.put(std::vector<DraftSlot>(2)),
               .texts = device.put(Ids(size_t{2} * kStride, kVocab - 1)),
               .text_stride = kStride} {}

  /// A step in which every row has the logits `scores`, or else draws its own id of `drawn`.
  Batch step(const std::vector<Chunk>& chunks, const Ids& drawn, BatchRole role = {},
             const std::vector<double>& scores = {}) {
    Batch batch = device_.batch(chunks);
    batch.role = role;
    device_->anchor_sequences(batch, state_);
    device_->load_tokens(batch, state_);
    if (role == BatchRole::kTarget) device_->record_history(batch, state_);
    Grid logits(batch.logit_count, kVocab);
    for (int32_t row = 0; row < batch.logit_count; ++row) {
      for (int id = 0; id < std::ssize(scores); ++id) logits.at(row, id) = scores[id];
      if (scores.empty()) logits.at(row, drawn[row]) = std::log(kVocab - 1);
    }
    auto* proposals = device_.put(std::vector<Proposal>(batch.logit_count));
    auto* tokens = device_.put(std::vector<SampledToken>(batch.logit_count));
    device_->propose(batch, state_, device_.put(logits, DType::kFloat32), 0,
                     device_.blank(logits.rows, kVocab, DType::kFloat32), proposals);
    device_->decide(batch, state_, proposals, nullptr, 1, tokens);
    device_->keep_tokens(batch, state_, tokens);
    return batch;
  }

  /// The n-gram drafts after `text`, whose last token a step draws.
  Ids ngrams_after(const Ids& text) {
    const auto last = static_cast<int32_t>(text.size()) - 2;
    const Chunk chunk{.slot = 1,
                      .start = last - 1,
                      .tokens = {text[last - 1], text[last]},
                      .logit_rows = {0, 1},
                      .skipped = {text.begin(), text.begin() + last - 1}};
    device_->draft_ngrams(step({chunk}, {0, text.back()}), state_);
    const Drafts drafts = slot(1).drafts;
    return {drafts.ids, drafts.ids + drafts.count};
  }

  DraftSlot slot(int index) { return device_.get(state_.drafting + index, 1)[0]; }
  Ids text(int index) { return device_.get(state_.text_of(index), slot(index).newest + 1); }

 private:
  Device& device_;
  SamplerState state_;
};

Chunk verifying(int32_t slot, int32_t start, const Ids& tokens, Anchor anchor = Anchor::kNone) {
  Ids rows(tokens.size());
  std::iota(rows.begin(), rows.end(), 0);
  return {.slot = slot,
          .start = start,
          .tokens = tokens,
          .logit_rows = rows,
          .drafts = rows.back(),
          .anchor = anchor};
}

Chunk drafting(int32_t start, Anchor anchor, int rows = 1) {
  return {.start = start, .tokens = Ids(rows, kLastOutput), .logit_rows = {0}, .anchor = anchor};
}

TEST_P(Ops, AcceptsDraftsUpToTheFirstWrongOne) {
  Books books(device());
  books.step({{.tokens = {1, 2}, .logit_rows = {1}}, {.slot = 1, .tokens = {9}, .logit_rows = {0}}},
             {3, 8});
  books.step({verifying(0, 2, {3, 4, 5, 6}), verifying(1, 1, {8, 7, 6})}, {4, 30, 6, 7, 7, 6, 5});
  EXPECT_THAT(books.text(0), ElementsAre(1, 2, 3, 4, 30));
  EXPECT_EQ(books.slot(0).accepted, 1);
  EXPECT_THAT(books.text(1), ElementsAre(9, 8, 7, 6, 5));
  EXPECT_EQ(books.slot(1).accepted, 2);
}

TEST_P(Ops, AQueuedStepFindsItsPositionAndDraftsOnTheDevice) {
  Books books(device());
  books.step({{.tokens = {1, 2}, .logit_rows = {1}}}, {3});
  books.step({verifying(0, 2, {3, 4, 5})}, {4, 10, 0});
  const Batch mtp = books.step({drafting(0, Anchor::kVerified, 3)}, {11}, BatchRole::kMtp);
  EXPECT_EQ(device().get(mtp.sequences, 1)[0].start, 2);
  EXPECT_THAT(device().get(mtp.tokens, 2), ElementsAre(4, 10));
  EXPECT_THAT(device().get(mtp.logit_rows, 1), ElementsAre(1));
  const Batch next = books.step({drafting(1, Anchor::kNewest)}, {12}, BatchRole::kDraftModel);
  EXPECT_THAT(device().get(next.tokens, 1), ElementsAre(11));
  EXPECT_EQ(books.slot(0).drafts.count, 2);
  EXPECT_NEAR(books.slot(0).drafts.chances[1], std::sqrt(0.5), 1e-5);

  const Batch queued =
      books.step({verifying(0, 0, Ids(3, kLastOutput), Anchor::kNewest)}, {11, 12, 13});
  EXPECT_EQ(device().get(queued.sequences, 1)[0].start, 4);
  EXPECT_THAT(books.text(0), ElementsAre(1, 2, 3, 4, 10, 11, 12, 13));
  EXPECT_EQ(books.slot(0).drafts.count, 0);
}

// Each use of a token takes 2 off its score, so the answer is 0 1 0 1 2 0 1 2.
TEST_P(Ops, PenaltiesCountTheDraftsBeforeARowAndKeepOnlyAcceptedOnes) {
  Books books(device());
  const auto run = [&](Chunk chunk, BatchRole role = {}) {
    chunk.prompt_tokens = 1;
    chunk.sampling.frequency_penalty = 2;
    books.step({chunk}, {}, role, {13, 12, 9.5});
  };
  run({.tokens = {7}, .logit_rows = {0}});
  run(verifying(0, 1, {0, 1, 0, 2, 2, 2}));
  EXPECT_THAT(books.text(0), ElementsAre(7, 0, 1, 0, 1));
  for (int made = 0; made < 3; ++made) run(drafting(made, Anchor::kNewest), BatchRole::kDraftModel);
  run(verifying(0, 0, Ids(4, kLastOutput), Anchor::kNewest));
  EXPECT_THAT(books.text(0), ElementsAre(7, 0, 1, 0, 1, 2, 0, 1, 2));
}

TEST_P(Ops, DraftsWhatFollowedTheLongestAndThenTheLatestMatch) {
  Books books(device());
  EXPECT_THAT(books.ngrams_after({1, 2, 3, 4, 5, 2}), ElementsAre());
  EXPECT_THAT(books.ngrams_after({1, 2, 3, 4, 9, 2, 3, 5, 6, 1, 2, 3}),
              ElementsAre(4, 9, 2, 3, 5, 6, 1));
  EXPECT_THAT(books.ngrams_after({2, 3, 4, 2, 3, 5, 2, 3}), ElementsAre(5, 2, 3, 5, 2, 3, 5));
  EXPECT_THAT(books.ngrams_after({1, 6, 6, 6}), ElementsAre(6, 6, 6, 6, 6, 6, 6));
  for (const int at : {0, 254, 255, 300}) {  // a GPU's threads each look at several places
    Ids text(600, 0);
    std::iota(text.begin() + at, text.begin() + at + 9, 1);
    text.insert(text.end(), {20, 1, 2});
    EXPECT_THAT(books.ngrams_after(text), ElementsAre(3, 4, 5, 6, 7, 8, 9)) << at;
  }
}

}  // namespace
}  // namespace tandem::test
