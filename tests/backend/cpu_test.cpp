// The op suite on the CPU, and what the CPU alone promises.

#include <hwy/targets.h>

#include <cmath>

#include "backend/cpu/cpu_backend.hpp"
#include "tests/backend/attention_layer.hpp"
#include "tests/backend/expert_layer.hpp"
#include "tests/backend/latent_layer.hpp"
#include "tests/backend/ops.hpp"
#include "util/strings.hpp"

namespace tandem::test {
namespace {

INSTANTIATE_TEST_SUITE_P(Cpu, Ops,
                         testing::Values(Subject{"1_thread", [] { return make_cpu_backend(1); }},
                                         Subject{"3_threads", [] { return make_cpu_backend(3); }}),
                         subject_name);

#if HWY_ARCH_X86
/// The kernels for processors that lack `missing` and every wider instruction set.
Subject without(const char* name, int64_t missing) {
  return {name, [missing] {
            hwy::DisableTargets(2 * missing - 1);
            std::unique_ptr<Backend> backend = make_cpu_backend(1);
            hwy::DisableTargets(0);
            return backend;
          }};
}

INSTANTIATE_TEST_SUITE_P(OlderCpu, Ops,
                         testing::Values(without("no_avx2", HWY_AVX2),
                                         without("no_sse4", HWY_SSE4)),
                         subject_name);

TEST(OlderCpu, GetsOtherKernels) {
  EXPECT_THAT(without("", HWY_AVX2).make()->info().description, testing::StartsWith("SSE4"));
}
#endif

TEST(CpuRows, GemmIgnoresTheBatchAndTheThreads) {
  std::mt19937 random(1);
  for (const DType stored : {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat8}) {
    const Grid x = random_grid(random, 131, 2311, DType::kFloat32);
    const MatrixFormat weight{75, x.cols, {stored, 32, 128}, 1};
    const Stack stack = random_stack(random, weight);
    const Grid bias = random_grid(random, 1, weight.rows, DType::kFloat32);
    const auto product = [&](int threads, Range rows) {
      Device device(make_cpu_backend(threads));
      const TensorView sum = device.blank(rows.size(), weight.rows, DType::kFloat32);
      device->linear(device.put(x.slice_rows(rows), DType::kFloat32), device.matrix(stack),
                     device.put_floats(bias), sum);
      return device.get(sum);
    };
    const Grid all = product(1, {0, x.rows});
    for (const Range rows :
         {Range{0, 1}, {130, 131}, {5, 7}, {9, 16}, {9, 18}, {1, 34}, {0, 131}}) {
      EXPECT_TRUE(identical(product(3, rows), all.slice_rows(rows))) << name_of(stored);
    }
  }
}

TEST(CpuRows, AttentionIgnoresTheBatchAndTheThreads) {
  std::mt19937 random(2);
  for (const DType kv_type : kAllTypes) {
    const AttentionShape shape{80, {0, 7, 10}, {kv_type}};
    const int64_t cols = shape.query_cols() + 2 * shape.kv_cols();
    const std::vector sequences{random_grid(random, 300, cols, DType::kFloat32),
                                random_grid(random, 20, cols, DType::kFloat32)};
    const Turning turning{rotary_frequencies(shape.head_dim)};
    Device one(make_cpu_backend(1));
    const Grid all = AttentionLayer(one, shape, sequences, turning).step({{0, {0, 300}}})[0].out;

    Device three(make_cpu_backend(3));
    AttentionLayer layer(three, shape, sequences, turning);
    int64_t other = 0;
    for (const Range rows : {Range{0, 1}, {1, 8}, {8, 139}, {139, 140}, {140, 299}, {299, 300}}) {
      const Grid out = layer.step({{1, {other, other + 3}}, {0, rows}})[1].out;
      EXPECT_TRUE(identical(out, all.slice_rows(rows))) << name_of(kv_type);
      other += 3;
    }
  }
}

TEST(CpuRows, AbsorbedAttentionIgnoresTheBatchAndTheThreads) {
  constexpr auto kOp = MlaLayer::Op::kAttendLatent;
  for (const DType kv_type : kAllTypes) {
    const MlaShape shape{7, 72, 22, 24, 40, {kv_type}};
    const std::mt19937 random(3);
    Device one(make_cpu_backend(1), shape.limits(150));
    const Grid all = MlaLayer(one, shape, {150, 20}, random).step(kOp, {{0, {0, 150}}})[0].out;

    Device three(make_cpu_backend(3), shape.limits(150));
    MlaLayer layer(three, shape, {150, 20}, random);
    int64_t other = 0;
    for (const Range rows : {Range{0, 1}, {1, 8}, {8, 139}, {139, 140}, {140, 150}}) {
      const Grid out = layer.step(kOp, {{1, {other, other + 3}}, {0, rows}})[1].out;
      EXPECT_TRUE(identical(out, all.slice_rows(rows))) << name_of(kv_type);
      other += 3;
    }
  }
}

TEST(CpuRows, ExpandedAttentionIgnoresOtherSequencesAndTheThreads) {
  const MlaShape shape{3, 72, 22, 24, 40, {DType::kBFloat16}};
  const auto last_part = [&](int threads, const std::vector<std::vector<MlaLayer::Part>>& steps) {
    Device device(make_cpu_backend(threads), shape.limits(512));
    MlaLayer layer(device, shape, {250, 250}, std::mt19937(4));
    Grid out;
    for (const auto& parts : steps) out = layer.step(MlaLayer::Op::kAttendLatent, parts).back().out;
    return out;
  };
  const Grid alone = last_part(1, {{{0, {0, 250}}}});
  EXPECT_TRUE(identical(last_part(3, {{{1, {0, 250}}, {0, {0, 250}}}}), alone));
  EXPECT_TRUE(identical(last_part(3, {{{0, {0, 45}}}, {{1, {0, 1}}, {0, {45, 250}}}}),
                        alone.slice_rows({45, 250})));
  // A short chunk takes the other form, which shows only in the rounding.
  const Grid absorbed = last_part(1, {{{0, {0, 200}}}, {{0, {200, 250}}}});
  EXPECT_FALSE(identical(absorbed, alone.slice_rows({200, 250})));
  EXPECT_TRUE(within(absorbed, {alone.slice_rows({200, 250}), Grid(50, alone.cols, 1e-5)}));
}

TEST(CpuRows, ExpertsIgnoreTheBatchAndTheThreads) {
  std::mt19937 random(5);
  for (const DType stored : {DType::kBFloat16, DType::kFloat8}) {
    const ExpertShape shape{600, 75, {1, 8}, 9, 4, stored, 128, 128};
    const ExpertLayer layer(shape, random);
    const ExpertInput input = layer.random_input(random, 300, DType::kFloat32);
    const auto sum = [&](int threads, Range rows) {
      Device device(make_cpu_backend(threads), shape.limits(rows.size()));
      return layer.run(device, input.slice_rows(rows), DType::kFloat32, Device::kOddMargin);
    };
    const Grid all = sum(1, {0, 300});
    for (const Range rows : {Range{0, 1}, {299, 300}, {5, 7}, {1, 34}, {0, 300}}) {
      EXPECT_TRUE(identical(sum(3, rows), all.slice_rows(rows))) << name_of(stored);
    }
  }
}

TEST(CpuFloat8, PassesOnANaNCode) {
  Device device(make_cpu_backend(1));
  constexpr int kSide = 35;
  for (const int row : {5, 34}) {  // loaded among many rows, and alone
    std::vector<uint8_t> codes(2 * kSide * kSide, 0x7e);
    codes[(kSide + row) * kSide + 9] = 0xff;
    const Stack stack = float8_stack({kSide, kSide, {DType::kFloat8, 128, 128}, 2}, codes, {1, 1});
    const TensorView out = device.blank(1, 2 * kSide, DType::kFloat32);
    device->per_head_linear(device.put(Grid(1, 2 * kSide, 1), DType::kFloat32),
                            device.matrix(stack), out);
    EXPECT_TRUE(identical(device.get(out).slice_cols({0, kSide}), Grid(1, kSide, 448 * kSide)));
    EXPECT_TRUE(std::isnan(device.get(out).at(0, kSide + row))) << row;
  }
}

TEST(CpuScratch, IsSmallAtDeepSeekV3sSize) {
  const auto backend = make_cpu_backend(1);
  OpLimits limits{.rows = 512, .head_dim = 128, .query_heads = 128};
  EXPECT_EQ(backend->reserved_bytes(limits), 0U);
  limits = {.rows = 512,
            .head_dim = 576,
            .query_heads = 128,
            .latent_dim = 512,
            .experts = 256,
            .chosen_experts = 8,
            .expert_width = 2048,
            .hidden = 7168};
  EXPECT_GT(backend->reserved_bytes(limits), 512 * 7168 * sizeof(float));
  EXPECT_LT(backend->reserved_bytes(limits), 32 * kMiB);
}

}  // namespace
}  // namespace tandem::test
