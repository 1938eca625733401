// The kernels skip the work that a shape does not need. No result shows that, but the emulator's
// counts do.

#include "backend/cuda/device_matrix.hpp"
#include "backend/cuda/gpu.hpp"
#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/grouped_gemm.hpp"
#include "tests/backend/cuda_subjects.hpp"
#include "tests/backend/latent_layer.hpp"
#include "tests/backend/sampler.hpp"
#include "tests/emulator/tally.hpp"

namespace tandem::test {
namespace {

using emulator::KernelWork;

class Work : public testing::Test {
 protected:
  static constexpr DType kType = DType::kBFloat16;
  static constexpr int kDim = 64;
  static constexpr int64_t kValueBytes = 2;

  KernelWork work_of(const std::function<void()>& launch) {
    device_.wait();
    emulator::take_kernel_work();
    launch();
    device_.wait();
    return emulator::take_kernel_work();
  }

  /// Only the fast kernels take aligned rows.
  KernelWork attention(Range positions, bool fast, std::vector<int32_t> first_query = {0, 1}) {
    const AttentionShape shape{kDim, std::move(first_query), {kType, fast}};
    AttentionLayer layer(device_, shape,
                         {Grid(positions.end, shape.query_cols() + 2 * shape.kv_cols())});
    KernelWork work;
    layer.attend_with(
        [&](const auto&... arguments) { work = work_of([&] { device_->attend(arguments...); }); });
    layer.step({{0, positions}});
    return work;
  }

  KernelWork latent_attention(Range positions, bool fast) {
    const MlaShape shape{1, kDim, 32, 16, 16, {kType, fast}};
    device_->reserve(shape.limits(positions.size()));
    MlaLayer layer(device_, shape, {static_cast<int>(positions.end)}, random_);
    KernelWork work;
    layer.attend_with([&](const auto&... arguments) {
      work = work_of([&] { device_->attend_absorbed(arguments...); });
    });
    layer.step(MlaLayer::Op::kAttendAbsorbed, {{0, positions}});
    return work;
  }

  cuda::GroupedGemm product(int rows, int outputs, int cols) {
    return {device_.put(Grid(rows, cols), kType, Device::kAlignedMargin),
            cuda::stack_of(device_.matrix(Grid(outputs, cols), kType)),
            device_.blank(rows, outputs, kType)};
  }

  KernelWork grouped(const cuda::GroupedGemm& product, bool fast) {
    EXPECT_EQ(cuda::prepare_grouped_gemm(), cudaSuccess);
    return work_of([&] {
      EXPECT_EQ(cuda::grouped_gemm(stream(), product, fast, {kH100Sms, kH100SharedBytes}),
                cudaSuccess);
    });
  }

  KernelWork streamed(const cuda::GroupedGemm& product, int sms) {
    return work_of([&] {
      EXPECT_EQ(
          cuda::gemv(stream(), product.input, product.weights, nullptr, false, product.out, sms),
          cudaSuccess);
    });
  }

  /// Every token is fetched, so only the bytes tell apart lengths that end in the same tile.
  static KernelWork but_bytes(KernelWork work) {
    work.fetched_bytes = 0;
    return work;
  }

  cudaStream_t stream() { return static_cast<cudaStream_t>(device_->native_stream()); }

  Device device_{make_cuda_backend(0, kType)};
  std::mt19937 random_{1};
};

TEST_F(Work, ADecodeFetchesEachKeyAndValueOnce) {
  for (const int length : {1, 16, 21, 150}) {
    EXPECT_EQ(attention({length - 1, length}, true).fetched_bytes, kValueBytes * length * 2 * kDim);
  }
  for (const int length : {1, 16, 21, 150}) {
    EXPECT_EQ(latent_attention({length - 1, length}, true).fetched_bytes,
              kValueBytes * length * (kDim + 32));
  }
}

TEST_F(Work, ALongPromptsMlaTakesTheMultiplicationsOfTheExpandedForm) {
  constexpr int64_t kRows = 384;
  constexpr int64_t kContext = 1024;
  const MlaShape shape{1, 512, 64, 128, 128, {kType, true}};
  device_->reserve(shape.limits(kRows));
  MlaLayer layer(device_, shape, {kContext}, random_);
  layer.step(MlaLayer::Op::kNone, {{0, {0, kContext - kRows}}});
  emulator::take_tally();
  const KernelWork work = work_of([&] {
    layer.step(MlaLayer::Op::kAttendLatent, {{0, {kContext - kRows, kContext}}});
  });
  EXPECT_EQ(emulator::take_tally().cublas_multiply_adds, kContext * 512 * (128 + 128));
  constexpr int64_t kPairs = kRows * (kContext - (kRows - 1) / 2);
  EXPECT_GE(work.multiply_adds, kPairs * (128 + 64 + 128));  // absorbed, they would be 1,088
  EXPECT_LE(work.multiply_adds, (kPairs + kRows * 16) * (128 + 64 + 128))
      << "masked on the diagonal";
}

TEST_F(Work, AnFp8LinearOfUpTo256RowsGoesThroughNoWorkspace) {
  const Stack stack = random_stack(random_, {128, 256, {DType::kFloat8, 128, 128}});
  device_->reserve(limits_for(257, {stack.format}));
  const Matrix& weight = device_.matrix(stack);
  for (const int rows : {33, 128, 256, 257}) {
    const cuda::GroupedGemm gemm = product(rows, 128, 256);
    emulator::take_tally();
    const KernelWork work =
        work_of([&] { device_->linear(gemm.input, weight, nullptr, gemm.out); });
    const emulator::Tally tally = emulator::take_tally();
    // Only cuBLAS reads dequantised weights, and only a second launch could write them.
    EXPECT_EQ(tally.launches, rows <= 256 ? 1 : 2) << rows;
    EXPECT_EQ(tally.cublas_multiply_adds == 0, rows <= 256) << rows;
    EXPECT_EQ(work.multiply_adds > 0, rows <= 256) << rows;
  }
}

TEST_F(Work, FewRowsAfterALongContextSpreadOverAsManyBlocksAsOneDoes) {
  constexpr int kLength = 2048;
  const KernelWork one = attention({kLength - 1, kLength}, true);
  const KernelWork latent = latent_attention({kLength - 1, kLength}, true);
  EXPECT_EQ(one.fetching_blocks, 2 * cuda::choose_gpu(0).sms.count);
  EXPECT_EQ(latent.fetching_blocks, one.fetching_blocks);
  for (const int rows : {4, 16}) {
    const KernelWork few = attention({kLength - rows, kLength}, true);
    const KernelWork few_latent = latent_attention({kLength - rows, kLength}, true);
    EXPECT_EQ(few.fetching_blocks, one.fetching_blocks);
    EXPECT_EQ(few.fetched_bytes, one.fetched_bytes) << "the rows share each read";
    EXPECT_EQ(few_latent.fetching_blocks, latent.fetching_blocks);
    EXPECT_EQ(few_latent.fetched_bytes, latent.fetched_bytes);
  }
  // Three bands share a split, and start no second wave.
  EXPECT_EQ(attention({kLength - 16, kLength}, true, {0, 3}).fetching_blocks,
            one.fetching_blocks / 3 * 3);
}

TEST_F(Work, OnlyDraftsAndShortFollowUpsOnLongContextsAreSplit) {
  for (const Range rows : {Range{120, 128}, {144, 153}, {1024, 1088}}) {
    EXPECT_GT(attention(rows, true).fetching_blocks, 1) << rows.begin;
  }
  for (const Range rows : {Range{143, 152}, {1023, 1087}, {1040, 1105}}) {
    EXPECT_EQ(attention(rows, true).fetching_blocks, 1) << rows.begin;
  }
}

TEST_F(Work, AContextThatFillsItsLastTileStartsNoOther) {
  for (const bool fast : {true, false}) {
    EXPECT_EQ(but_bytes(attention({255, 256}, fast)), but_bytes(attention({254, 255}, fast)));
  }
  // The tile's context ends with a stage, and then only its first warp's does.
  EXPECT_EQ(but_bytes(attention({55, 64}, true)), but_bytes(attention({54, 63}, true)));
  EXPECT_EQ(but_bytes(attention({32, 96}, true)), but_bytes(attention({31, 95}, true)));
  EXPECT_NE(but_bytes(attention({32, 96}, true)), but_bytes(attention({33, 97}, true)));

  EXPECT_EQ(latent_attention({127, 128}, false), latent_attention({126, 127}, false));
  EXPECT_EQ(but_bytes(latent_attention({16, 50}, true)),
            but_bytes(latent_attention({15, 49}, true)));
}

TEST_F(Work, QueriesThatFillAWarpOrABlockStartNoOther) {
  EXPECT_EQ(but_bytes(attention({0, 32}, true)), but_bytes(attention({0, 31}, true)));
  // The larger group sets the grid.
  for (const bool fast : {true, false}) {
    EXPECT_EQ(attention({0, 1}, fast, {0, 16, 33}), attention({0, 1}, fast, {0, 15, 32}));
  }
}

TEST_F(Work, AGemmOfWholeTilesMultipliesNoPaddingAndFetchesNothingTwice) {
  const KernelWork work = grouped(product(16, 32, 256), true);
  EXPECT_EQ(work.multiply_adds, 16 * 32 * 256);
  EXPECT_EQ(work.fetched_bytes, kValueBytes * (16 + 32) * 256);
  EXPECT_EQ(streamed(product(8, 16, 160), kH100Sms).multiply_adds, 8 * 16 * 160);
  EXPECT_EQ(grouped(product(1, 32, 8), false).warp_collectives,
            2 * grouped(product(1, 16, 8), false).warp_collectives);
}

TEST_F(Work, AGemvOfGroupedWeightsStopsAtTheEndOfARow) {
  const Stack stack = random_stack(random_, {16, 128, kGroupedFormats[0]});
  cuda::GroupedGemm gemm = product(8, 16, 128);
  gemm.weights = cuda::stack_of(device_.matrix(stack));
  EXPECT_EQ(streamed(gemm, kH100Sms).multiply_adds, 8 * 16 * 128);
}

TEST_F(Work, ThreeBlocksOnEachSmPrefetchTheirWeightsOnce) {
  EXPECT_EQ(streamed(product(1, 80, 128), kH100Sms).prefetched_bytes, kValueBytes * 80 * 128);
  EXPECT_EQ(streamed(product(1, 80, 128), 1).prefetched_bytes, kValueBytes * 3 * 16 * 128);
}

TEST_F(Work, LogprobsAreSelectedOnlyIfAskedFor) {
  const Grid logits = random_grid(random_, 1, 300, DType::kFloat32);
  Sampler sampler(device_, 300);
  const auto barriers_for = [&](int wanted) {
    return work_of([&] { sampler.draw(logits, {.top_logprobs = wanted}, 1); }).barriers;
  };
  EXPECT_LT(barriers_for(0), barriers_for(1));
}

}  // namespace
}  // namespace tandem::test
