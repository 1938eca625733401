// MLA's tensor-core kernels, called directly: so nothing can fall back to the plain
// one, and the work is cut as for cards of any size.

#include <cmath>
#include <numeric>

#include "kernels/cuda/mla.hpp"
#include "tests/backend/cuda_subjects.hpp"
#include "tests/backend/latent_layer.hpp"

namespace tandem::test {
namespace {

using Op = MlaLayer::Op;
using Part = MlaLayer::Part;

constexpr Op kAttend = Op::kAttendAbsorbed;

class TensorCoreMla : public Ops {
 protected:
  MlaShape shape_of(int32_t heads, int32_t latent = 64, int32_t rotary = 32) {
    return {heads, latent, rotary, 16, 16, {activation(), true}};
  }

  cudaStream_t stream() { return static_cast<cudaStream_t>(device()->native_stream()); }

  /// Each call gets a workspace of NaN, no larger than it is promised.
  MlaLayer::Attend as_on(int sm_count, size_t shared_bytes = kH100SharedBytes) {
    EXPECT_EQ(cuda::prepare_fast_mla(), cudaSuccess);
    return
        [this, sm_count, shared_bytes](const Batch& batch, TensorView absorbed, TensorView queries,
                                       const KvCache& cache, float scale, TensorView out) {
          void* workspace = device().poisoned(
              cuda::fast_mla_workspace_bytes(batch.row_count, cache.latent_dim, sm_count));
          EXPECT_EQ(cuda::fast_attend_absorbed(stream(), batch, absorbed, queries, cache, scale,
                                               out, workspace, {sm_count, shared_bytes}),
                    cudaSuccess);
        };
  }

  /// Stores all but the last token of each sequence, and returns the step that decodes those.
  static std::vector<Part> prepare_decodes(MlaLayer& layer, const std::vector<int>& lengths) {
    std::vector<Part> decodes;
    for (int i = 0; i < std::ssize(lengths); ++i) {
      if (lengths[i] > 1) layer.step(Op::kNone, {{i, {0, lengths[i] - 1}}});
      decodes.push_back({i, {lengths[i] - 1, lengths[i]}});
    }
    return decodes;
  }

  /// The `rows` of one head whose query is zero, over `keys` [tokens, 64 + 32]. Their norm leaves
  /// a latent that holds a single 1 as it is.
  Grid attend_evenly(const Grid& keys, Range rows) {
    constexpr int kMargin = Device::kAlignedMargin;
    std::vector<int32_t> pages(ceil_div(keys.rows, kPageTokens));
    std::iota(pages.rbegin(), pages.rend(), 0);
    const auto batch_of = [&](Range range) {
      return device().batch({{.start = static_cast<int32_t>(range.begin),
                              .tokens = std::vector<int32_t>(range.size()),
                              .pages = pages}});
    };
    const auto zeros = [&](int64_t cols) {
      return device().put(Grid(rows.size(), cols), activation(), kMargin);
    };
    KvCache cache{.type = activation(), .kv_heads = 1, .head_dim = 96, .latent_dim = 64};
    cache.data = device().poisoned(pages.size() * cache.page_bytes());
    const MlaRotation rotation{.frequencies = device().put_floats(Grid(1, 16)),
                               .amplitude = 1,
                               .latent_norm = device().put_floats(Grid(1, 64, 0.125))};
    EXPECT_EQ(
        cuda::rotate_and_store_latent(
            stream(),
            {batch_of({0, keys.rows}), {}, 0, device().put(keys, activation()), rotation, cache}),
        cudaSuccess);
    const TensorView out = device().blank(rows.size(), 64, activation(), kMargin);
    as_on(4)(batch_of(rows), zeros(64), zeros(32), cache, 1, out);
    return device().get(out);
  }
};

/// Token t has a 1 in column t % 64.
Grid marked_keys(int tokens) {
  Grid keys(tokens, 96);
  for (int token = 0; token < tokens; ++token) keys.at(token, token % 64) = 1;
  return keys;
}

INSTANTIATE_TEST_SUITE_P(Cuda, TensorCoreMla, testing::ValuesIn(fast_cuda_subjects()),
                         subject_name);

TEST_P(TensorCoreMla, IsWhatTheBackendRunsOnAlignedViews) {
  const MlaShape shape = shape_of(3);
  MlaLayer layer(renew_device(shape.limits(20)), shape, {20}, random_);
  const auto result = [&] { return layer.step(kAttend, {{0, {0, 20}}})[0].out; };
  const Grid by_backend = result();
  layer.attend_with(as_on(1));
  EXPECT_TRUE(identical(by_backend, result()));
  layer.attend_with([&](const auto&... arguments) {
    EXPECT_EQ(cuda::attend_absorbed(stream(), arguments...), cudaSuccess);
  });
  EXPECT_TRUE(layer.step_matches(kAttend, {{0, {0, 20}}}));
  EXPECT_FALSE(identical(by_backend, result()));
}

TEST_P(TensorCoreMla, DecodesAtTheEdgesOfPagesAndSplits) {
  const std::vector<int> lengths{1, 15, 16, 17, 64, 65, 129, 700};
  MlaLayer layer(device(), shape_of(3), lengths, random_);
  const std::vector<Part> decodes = prepare_decodes(layer, lengths);
  for (const int sm_count : {1, 4, kH100Sms}) {
    layer.attend_with(as_on(sm_count));
    EXPECT_TRUE(layer.step_matches(kAttend, decodes)) << sm_count;
  }
}

TEST_P(TensorCoreMla, MergesMoreSplitsThanItHasTeams) {
  MlaLayer layer(device(), shape_of(2, 512, 64), {590}, random_);
  layer.attend_with(as_on(kH100Sms));
  EXPECT_TRUE(layer.step_matches(kAttend, prepare_decodes(layer, {590})));
}

// A few tokens dominate a sharp softmax, and rounding hides one that is lost from a flat one. Here
// all weights are exactly 1, and a column's result counts the tokens that have a 1 in it.
TEST_P(TensorCoreMla, CountsEveryTokenOnce) {
  constexpr int kLength = 777;
  for (const Range rows : {Range{700, kLength}, {kLength - 1, kLength}}) {
    Bounded shares = exactly(Grid(rows.size(), 64));
    for (int64_t row = 0; row < rows.size(); ++row) {
      const int64_t token = rows.begin + row;
      for (int col = 0; col < 64; ++col) {
        const int64_t count = (token + 64 - col) / 64;
        shares.value.at(row, col) = count / (token + 1.0);
        shares.error.at(row, col) = 0x1p-21 * shares.value.at(row, col);  // of the division
      }
    }
    EXPECT_TRUE(within(attend_evenly(marked_keys(kLength), rows), stored_as(activation(), shares)));
  }
}

TEST_P(TensorCoreMla, TakesUpTo128Heads) {
  for (const int heads : {17, 128}) {
    MlaLayer layer(device(), shape_of(heads), {80}, random_);
    layer.attend_with(as_on(16));
    layer.step(Op::kNone, {{0, {0, 77}}});
    EXPECT_TRUE(layer.step_matches(kAttend, {{0, {77, 79}}}));
    EXPECT_TRUE(layer.step_matches(kAttend, {{0, {79, 80}}}));
  }
}

TEST_P(TensorCoreMla, MixesPrefillsWithLongDecodes) {
  MlaLayer layer(device(), shape_of(3, 512, 32), {17, 130, 66, 1, 2}, random_);
  layer.attend_with(as_on(8));
  layer.step(Op::kNone, {{1, {0, 129}}, {2, {0, 54}}});
  EXPECT_TRUE(layer.step_matches(
      kAttend, {{0, {0, 17}}, {1, {129, 130}}, {2, {54, 66}}, {3, {0, 1}}, {4, {0, 2}}}));
}

TEST_P(TensorCoreMla, SplitsTheContextsOfDraftsAndShortFollowUps) {
  const std::vector<Part> parts{{0, {253, 258}}, {1, {0, 8}}, {2, {90, 91}}, {3, {320, 340}}};
  MlaLayer layer(device(), shape_of(5), {258, 8, 91, 340}, random_);
  layer.step(Op::kNone, {{0, {0, 253}}, {2, {0, 90}}, {3, {0, 320}}});
  for (const int sm_count : {4, kH100Sms}) {
    layer.attend_with(as_on(sm_count));
    EXPECT_TRUE(layer.step_matches(kAttend, parts)) << sm_count;
  }
}

TEST_P(TensorCoreMla, PaddingGetsZerosAndChangesNoBit) {
  const std::vector<int> lengths{3, 170, 3, 300};
  MlaLayer layer(device(), shape_of(3), lengths, random_);
  layer.attend_with(as_on(8));
  std::vector<Part> parts = prepare_decodes(layer, lengths);
  const std::vector<MlaLayer::Result> unpadded = layer.step(kAttend, parts);
  const Grid zeros(1, 3 * 64);
  parts.resize(8, AttentionLayer::kPadding);
  const std::vector<MlaLayer::Result> padded = layer.step(kAttend, parts);
  for (size_t i = 0; i < padded.size(); ++i) {
    EXPECT_TRUE(identical(padded[i].out, i < unpadded.size() ? unpadded[i].out : zeros)) << i;
  }
}

TEST_P(TensorCoreMla, PassesOnANaNKeyFromAnySplit) {
  for (const int token : {0, 100, 192}) {
    Grid keys = marked_keys(193);
    keys.at(token, 90) = NAN;  // in the rotary part, which only one warp sees
    EXPECT_TRUE(std::isnan(attend_evenly(keys, {192, 193}).at(0, 0))) << token;
  }
}

}  // namespace
}  // namespace tandem::test
