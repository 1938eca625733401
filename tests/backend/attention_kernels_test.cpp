// The tensor-core attention kernels, called directly: so nothing can fall back to the plain one,
// and the work is cut as for cards of any size.

#include <cmath>

#include "kernels/cuda/fast_attention.hpp"
#include "tests/backend/attention_layer.hpp"
#include "tests/backend/cuda_subjects.hpp"

namespace tandem::test {
namespace {

using Part = AttentionLayer::Part;

class TensorCoreAttention : public Ops {
 protected:
  AttentionShape shape_of(int head_dim, std::vector<int32_t> first_query) {
    return {head_dim, std::move(first_query), {activation(), true}};
  }

  std::vector<Grid> random_sequences(const AttentionShape& shape, const std::vector<int>& lengths,
                                     double spread = 1.5) {
    std::vector<Grid> sequences;
    sequences.reserve(lengths.size());
    for (const int length : lengths) {
      sequences.push_back(
          random(length, shape.query_cols() + 2 * shape.kv_cols(), activation(), spread));
    }
    return sequences;
  }

  /// Each call gets a workspace of NaN, no larger than it is promised.
  AttentionLayer::Attend as_on(int sm_count, size_t shared_bytes = kH100SharedBytes) {
    EXPECT_EQ(cuda::prepare_fast_attention(), cudaSuccess);
    return [this, sm_count, shared_bytes](const Batch& batch, TensorView queries,
                                          const HeadGroups& groups, const KvCache& cache,
                                          float scale, TensorView out) {
      void* workspace = device().poisoned(
          cuda::fast_attention_workspace_bytes(batch.row_count, cache.head_dim, sm_count));
      EXPECT_EQ(
          cuda::fast_attend(static_cast<cudaStream_t>(device()->native_stream()), batch, queries,
                            groups, cache, scale, out, workspace, {sm_count, shared_bytes}),
          cudaSuccess);
    };
  }

  /// Stores all but the last token of each sequence, and returns the step that decodes those.
  static std::vector<Part> prepare_decodes(AttentionLayer& layer, const std::vector<int>& lengths) {
    std::vector<Part> decodes;
    for (int i = 0; i < std::ssize(lengths); ++i) {
      if (lengths[i] > 1) layer.store({{i, {0, lengths[i] - 1}}});
      decodes.push_back({i, {lengths[i] - 1, lengths[i]}});
    }
    return decodes;
  }
};

INSTANTIATE_TEST_SUITE_P(Cuda, TensorCoreAttention, testing::ValuesIn(fast_cuda_subjects()),
                         subject_name);

TEST_P(TensorCoreAttention, IsWhatTheBackendRunsOnAlignedViews) {
  AttentionShape shape = shape_of(128, {0, 3});
  const std::vector<Grid> sequences = random_sequences(shape, {20});
  AttentionLayer layer(device(), shape, sequences);
  const Grid by_backend = layer.step({{0, {0, 20}}})[0].out;
  layer.attend_with(as_on(1));
  EXPECT_TRUE(identical(by_backend, layer.step({{0, {0, 20}}})[0].out));
  shape.storage.aligned = false;
  AttentionLayer plain(device(), shape, sequences);
  EXPECT_TRUE(plain.step_matches({{0, {0, 20}}}));
  EXPECT_FALSE(identical(by_backend, plain.step({{0, {0, 20}}})[0].out));
}

TEST_P(TensorCoreAttention, DecodesAtTheEdgesOfPagesAndSplits) {
  const std::vector<int> lengths{1, 15, 16, 17, 64, 65, 129, 700};
  for (const int head_dim : {64, 128, 256}) {
    const AttentionShape shape = shape_of(head_dim, {0, 7, 8});
    AttentionLayer layer(device(), shape, random_sequences(shape, lengths));
    const std::vector<Part> decodes = prepare_decodes(layer, lengths);
    for (const int sm_count : {1, 4, kH100Sms}) {
      layer.attend_with(as_on(sm_count));
      EXPECT_TRUE(layer.step_matches(decodes)) << head_dim << " on " << sm_count;
    }
  }
}

TEST_P(TensorCoreAttention, MergesMoreSplitsThanItHasTeams) {
  for (const int head_dim : {64, 128, 256}) {
    const AttentionShape shape = shape_of(head_dim, {0, 2});
    AttentionLayer layer(device(), shape, random_sequences(shape, {1203}));
    layer.attend_with(as_on(kH100Sms));
    EXPECT_TRUE(layer.step_matches(prepare_decodes(layer, {1203}))) << head_dim;
  }
}

// A few tokens dominate a sharp softmax, and rounding hides one that is lost from a flat one. Here
// all weights are exactly 1, and a column's result counts the tokens that have a 1 in it.
TEST_P(TensorCoreAttention, CountsEveryTokenOnce) {
  constexpr int kLength = 777;
  for (const int dim : {64, 128, 256}) {
    Grid qkv(kLength, 3 * dim);
    Bounded shares = exactly(Grid(kLength, dim));
    for (int token = 0; token < kLength; ++token) {
      qkv.at(token, 2 * dim + token % dim) = 1;
      for (int col = 0; col < dim; ++col) {
        const int count = (token + dim - col) / dim;
        shares.value.at(token, col) = count / (token + 1.0);
        shares.error.at(token, col) = 0x1p-21 * shares.value.at(token, col);  // of the division
      }
    }
    shares = stored_as(activation(), shares);
    AttentionLayer layer(device(), shape_of(dim, {0, 1}), {qkv});
    layer.attend_with(as_on(4));
    layer.store({{0, {0, 600}}});
    for (const Range rows : {Range{600, kLength - 1}, {kLength - 1, kLength}}) {
      EXPECT_TRUE(within(layer.step({{0, rows}})[0].out,
                         {shares.value.slice_rows(rows), shares.error.slice_rows(rows)}));
    }
  }
}

TEST_P(TensorCoreAttention, TakesGroupsOfAnySize) {
  for (const int head_dim : {64, 128, 256}) {
    const AttentionShape shape = shape_of(head_dim, {0, 1, 17, 52});
    AttentionLayer layer(device(), shape, random_sequences(shape, {150}));
    layer.attend_with(as_on(16));
    layer.store({{0, {0, 140}}});
    EXPECT_TRUE(layer.step_matches({{0, {140, 149}}})) << head_dim;
    EXPECT_TRUE(layer.step_matches({{0, {149, 150}}})) << head_dim;
  }
}

TEST_P(TensorCoreAttention, MasksTheLastTokenOfAStageFromAPrefillsFirstRow) {
  const AttentionShape shape = shape_of(64, {0, 1});
  AttentionLayer layer(device(), shape, random_sequences(shape, {75}, 0.3));
  layer.attend_with(as_on(4));
  layer.store({{0, {0, 62}}});
  EXPECT_TRUE(layer.step_matches({{0, {62, 75}}}));
}

TEST_P(TensorCoreAttention, MixesPrefillsWithLongDecodes) {
  const AttentionShape shape = shape_of(128, {0, 4, 7});
  AttentionLayer layer(device(), shape, random_sequences(shape, {32, 400, 78, 1, 2, 201}));
  layer.attend_with(as_on(8));
  layer.store({{1, {0, 399}}, {2, {0, 13}}, {5, {0, 200}}});
  EXPECT_TRUE(layer.step_matches(
      {{0, {0, 32}}, {1, {399, 400}}, {2, {13, 78}}, {3, {0, 1}}, {4, {0, 2}}, {5, {200, 201}}}));
}

// The last two are the longest follow-up that is split, and the shortest that is not.
TEST_P(TensorCoreAttention, SplitsTheContextsOfDraftsAndShortFollowUps) {
  const std::vector<Part> parts{{0, {253, 258}},   {1, {0, 8}},      {2, {127, 135}},
                                {3, {90, 91}},     {4, {192, 204}},  {5, {191, 203}},
                                {6, {1030, 1094}}, {7, {1040, 1105}}};
  const AttentionShape shape = shape_of(64, {0, 3, 4});
  AttentionLayer layer(device(), shape,
                       random_sequences(shape, {258, 8, 135, 91, 204, 203, 1094, 1105}));
  for (const Part& part : parts) {
    if (part.positions.begin > 0) layer.store({{part.sequence, {0, part.positions.begin}}});
  }
  for (const int sm_count : {4, kH100Sms}) {
    layer.attend_with(as_on(sm_count));
    EXPECT_TRUE(layer.step_matches({parts.begin(), parts.begin() + 6})) << sm_count;
  }
  for (const int alone : {6, 7}) EXPECT_TRUE(layer.step_matches({parts[alone]})) << alone;
}

TEST_P(TensorCoreAttention, TakesDraftsInABatchPaddedForAGraph) {
  const AttentionShape shape = shape_of(128, {0, 7});
  AttentionLayer layer(device(), shape, random_sequences(shape, {300, 70, 200}));
  layer.attend_with(as_on(16));
  layer.store({{0, {0, 296}}, {1, {0, 69}}, {2, {0, 192}}});
  std::vector<Part> parts{{0, {296, 300}}, {1, {69, 70}}, {2, {192, 200}}};
  const std::vector<AttentionLayer::Result> unpadded = layer.step(parts);
  EXPECT_TRUE(layer.step_matches(parts));
  parts.resize(6, AttentionLayer::kPadding);
  parts.resize(16, {-1, {}});
  const std::vector<AttentionLayer::Result> padded = layer.step(parts);
  for (size_t i = 0; i < unpadded.size(); ++i) {
    EXPECT_TRUE(identical(padded[i].out, unpadded[i].out)) << i;
  }
}

TEST_P(TensorCoreAttention, PaddingGetsZerosAndChangesNoBit) {
  std::vector<int> lengths(37, 3);  // more than a warp looks at in one go
  lengths[2] = 170;
  lengths[31] = 130;
  lengths[35] = 300;
  const AttentionShape shape = shape_of(64, {0, 3});
  AttentionLayer layer(device(), shape, random_sequences(shape, lengths));
  layer.attend_with(as_on(8));
  std::vector<Part> parts = prepare_decodes(layer, lengths);
  EXPECT_TRUE(layer.step_matches(parts));

  const std::vector<AttentionLayer::Result> unpadded = layer.step(parts);
  const Grid zeros(1, shape.query_cols());
  parts.resize(66, AttentionLayer::kPadding);
  const std::vector<AttentionLayer::Result> padded = layer.step(parts);
  for (size_t i = 0; i < padded.size(); ++i) {
    EXPECT_TRUE(identical(padded[i].out, i < unpadded.size() ? unpadded[i].out : zeros)) << i;
  }
  EXPECT_TRUE(identical(layer.step({AttentionLayer::kPadding})[0].out, zeros));
}

TEST_P(TensorCoreAttention, PassesOnANaNKeyFromAnySplit) {
  const AttentionShape shape = shape_of(64, {0, 1});
  for (const int token : {0, 100, 192}) {
    std::vector<Grid> sequences = random_sequences(shape, {193});
    sequences[0].at(token, 70) = NAN;
    AttentionLayer layer(device(), shape, sequences);
    layer.attend_with(as_on(4));
    EXPECT_TRUE(std::isnan(layer.step(prepare_decodes(layer, {193}))[0].out.at(0, 0))) << token;
  }
}

}  // namespace
}  // namespace tandem::test
