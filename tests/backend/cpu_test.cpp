// The op suite on the CPU, and what the CPU alone promises.

#include <hwy/targets.h>

#include "backend/cpu/cpu_backend.hpp"
#include "tests/backend/attention_layer.hpp"
#include "tests/backend/ops.hpp"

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

TEST(CpuRows, ProductIgnoresTheBatchAndTheThreads) {
  std::mt19937 random(1);
  for (const DType stored : kAllTypes) {
    const Grid x = random_grid(random, 131, 2311, DType::kFloat32);
    const Grid weight = random_grid(random, 75, x.cols, stored);
    const Grid bias = random_grid(random, 1, weight.rows, DType::kFloat32);
    const auto product = [&](int threads, Range rows) {
      Device device(make_cpu_backend(threads));
      const TensorView sum = device.blank(rows.size(), weight.rows, DType::kFloat32);
      device->linear(device.put(x.slice_rows(rows), DType::kFloat32), device.matrix(weight, stored),
                     device.put_floats(bias), sum);
      return device.get(sum);
    };
    const Grid all = product(1, {0, x.rows});
    for (const Range rows : {Range{0, 1}, {130, 131}, {5, 7}, {9, 16}, {1, 34}, {0, 131}}) {
      EXPECT_TRUE(identical(product(3, rows), all.slice_rows(rows))) << name_of(stored);
    }
  }
}

TEST(CpuRows, AttentionIgnoresTheBatchAndTheThreads) {
  std::mt19937 random(2);
  for (const DType kv_type : kAllTypes) {
    const AttentionShape shape{80, {0, 7, 10}, kv_type};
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

}  // namespace
}  // namespace tandem::test
