// What is particular to the CUDA products for experts, heads and FP8: the edges of their tiles and
// chunks, slabs, and graphs.

#include <fmt/format.h>

#include "backend/cuda/device_matrix.hpp"
#include "kernels/cuda/experts.hpp"
#include "tests/backend/cuda_subjects.hpp"
#include "tests/backend/expert_layer.hpp"

namespace tandem::test {
namespace {

constexpr std::array kWeightTypes{DType::kBFloat16, DType::kFloat8};

class ExpertKernels : public Ops {
 protected:
  Experts random_experts(const ExpertShape& shape) {
    return {device().matrix(random_stack(random_, shape.gate_up())),
            device().matrix(random_stack(random_, shape.down())),
            static_cast<int32_t>(shape.held.begin)};
  }
};

INSTANTIATE_TEST_SUITE_P(Cuda, ExpertKernels, testing::ValuesIn(fast_cuda_subjects()),
                         subject_name);

TEST_P(ExpertKernels, DequantizeEveryCodeExactly) {
  std::vector<uint8_t> codes(256);
  for (int code = 0; code < 256; ++code) codes[code] = code % 128 == 127 ? 0 : code;
  const Stack stack = float8_stack({16, 16, {DType::kFloat8, 128, 128}, 1}, codes, {1});
  const Matrix& matrix = device().matrix(stack);
  for (const int64_t rows : {16, 48}) {  // streamed, then in tiles
    Grid x(rows, 16);
    for (int64_t row = 0; row < rows; ++row) x.at(row, row % 16) = 1;
    const TensorView out = device().blank(rows, 16, activation());
    device()->per_head_linear(device().put(x, activation(), kAligned), matrix, out);
    EXPECT_TRUE(identical(device().get(out), reference::linear(exactly(x), stack.values).value));
  }
}

TEST_P(ExpertKernels, StreamRowsOfSeveralChunks) {
  for (const DType stored : kWeightTypes) {
    // Many warps on a row of gate and up, and then splits of a row of down. Both end within a
    // chunk.
    for (const ExpertShape& shape : {ExpertShape{2192, 16, {0, 2}, 3, 2, stored, 4, 64},
                                     {16, 1360, {1, 3}, 3, 2, stored, 128, 128}}) {
      const ExpertLayer layer(shape, random_);
      renew_device(shape.limits(2));
      EXPECT_TRUE(
          layer.matches(device(), layer.random_input(random_, 2, activation()), DType::kFloat32));
    }
  }
}

TEST_P(ExpertKernels, TakeBandsOfEveryHeight) {
  for (const DType stored : kWeightTypes) {
    // Two tiles of each weight, and more steps than stages. All rows choose both experts.
    const ExpertShape shape{336, 80, {1, 2}, 2, 2, stored, 8, 64};
    const ExpertLayer layer(shape, random_);
    for (const int64_t rows : {9, 64, 65, 97}) {
      renew_device(shape.limits(rows));
      EXPECT_TRUE(
          layer.matches(device(), layer.random_input(random_, rows, activation()), activation()))
          << rows << " rows";
    }
  }
}

TEST_P(ExpertKernels, SortAmongManyExperts) {
  const ExpertShape shape{16, 8, {5, 105}, 110, 4};
  const ExpertLayer layer(shape, random_);
  renew_device(shape.limits(300));
  EXPECT_TRUE(
      layer.matches(device(), layer.random_input(random_, 300, activation()), activation()));
}

TEST_P(ExpertKernels, MultiplyHeadsOfManyRows) {
  for (const DType stored : kWeightTypes) {
    const Stack stack = random_stack(random_, {137, 80, {stored, 64, 64}, 2});
    for (const int64_t rows : {32, 33, 70}) {
      EXPECT_TRUE(per_head_linear_matches(stack, rows, 8, kAligned)) << rows << " rows";
    }
  }
}

TEST_P(ExpertKernels, GiveARowTheSameBitsAmongOtherRows) {
  const ExpertShape shape{528, 144, {0, 3}, 4, 3};
  const ExpertLayer layer(shape, random_);
  const ExpertInput input = layer.random_input(random_, 60, activation());
  renew_device(shape.limits(60));
  const auto last_of = [&](int64_t rows) {
    const Grid sum =
        layer.run(device(), input.slice_rows({60 - rows, 60}), DType::kFloat32, kAligned);
    return sum.slice_rows({rows - 1, rows});
  };
  EXPECT_TRUE(identical(last_of(1), last_of(13)));   // streamed
  EXPECT_TRUE(identical(last_of(43), last_of(60)));  // sorted
}

TEST_P(ExpertKernels, GiveTheSameBitsInSlabs) {
  constexpr int32_t kRows = 70;
  const ExpertShape shape{304, 16, {0, 3}, 3, 2, DType::kFloat8, 64, 64};
  const ExpertInput input = ExpertLayer(shape, random_).random_input(random_, kRows, activation());
  renew_device(shape.limits(kRows));
  const Experts experts = random_experts(shape);
  const auto run = [&](size_t slab_bytes) {
    const cuda::ExpertStep step{device().put(input.activation, activation(), kAligned),
                                {device().put(input.choices), 2 * kRows, 2, 0, 3},
                                cuda::stack_of(experts.gate_up),
                                cuda::stack_of(experts.down),
                                device().put(input.sum, DType::kFloat32)};
    const size_t bytes =
        cuda::experts_workspace_bytes(2 * kRows, 3, shape.width, shape.hidden, slab_bytes);
    EXPECT_EQ(cuda::add_sorted_experts(static_cast<cudaStream_t>(device()->native_stream()), step,
                                       {static_cast<std::byte*>(device().poisoned(bytes)), bytes},
                                       true, {kH100Sms, kH100SharedBytes}),
              cudaSuccess);
    return std::pair(bytes, device().get(step.partial));
  };
  const auto whole = run(size_t{1} << 30);
  const auto in_slabs = run(0);
  EXPECT_LT(in_slabs.first, whole.first / 2);
  EXPECT_TRUE(identical(in_slabs.second, whole.second));
}

TEST_P(ExpertKernels, ReplayOnAnotherRouting) {
  for (const int64_t rows : {4, 72}) {
    SCOPED_TRACE(fmt::format("{} rows", rows));
    const ExpertShape shape{64, 32, {1, 7}, 8, 2, DType::kFloat8, 128, 128};
    renew_device(shape.limits(rows));
    const Experts experts = random_experts(shape);
    const Batch batch = device().batch({{.tokens = std::vector<int32_t>(rows)}});
    const TensorView x = device().put(random(rows, 64, activation()), activation(), kAligned);
    const TensorView logits = device().blank(rows, shape.experts, DType::kFloat32);
    const TensorView sum = device().blank(rows, shape.hidden, DType::kFloat32);
    ExpertChoice* choices = device().put(std::vector<ExpertChoice>(rows * shape.chosen));
    const auto step = [&] {
      device()->zero(sum);
      device()->route(batch, logits, {.chosen = shape.chosen}, choices);
      device()->add_experts(x, choices, shape.chosen, experts, sum);
    };

    // All rows tie at first, and so choose experts 0 and 1.
    device()->zero(logits);
    step();
    const Grid captured = device().get(sum);
    const std::unique_ptr<Graph> graph = device()->capture(step);
    const Grid spread = random(rows, shape.experts, DType::kFloat32);
    device()->copy(device().put(spread, DType::kFloat32), logits);
    graph->replay();
    const Grid replayed = device().get(sum);
    step();
    EXPECT_TRUE(identical(replayed, device().get(sum)));
    EXPECT_FALSE(identical(replayed, captured));

    // Bands of the wider routing must not outlive it.
    device()->zero(logits);
    graph->replay();
    EXPECT_TRUE(identical(device().get(sum), captured));
  }
}

}  // namespace
}  // namespace tandem::test
