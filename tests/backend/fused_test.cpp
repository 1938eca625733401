// The views that a GPU's fused kernels serve, whose rows start on 16 bytes; padding; and graphs.

#include <fmt/format.h>

#include <cmath>

#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

struct Gemm {
  int64_t rows, inputs, outputs;
};

/// Each row count up to one past the fused kernel's; inputs around one chunk and many; odd outputs.
constexpr std::array<Gemm, 10> kProducts{{{1, 8, 1},
                                          {1, 4360, 17},
                                          {2, 120, 9},
                                          {3, 128, 16},
                                          {4, 136, 7},
                                          {5, 552, 33},
                                          {6, 40, 409},
                                          {7, 2048, 8},
                                          {8, 1000, 31},
                                          {9, 64, 24}}};

TEST_P(Ops, MultipliesAFewAlignedRows) {
  for (const Gemm& shape : kProducts) {
    SCOPED_TRACE(fmt::format("{} rows of {} inputs", shape.rows, shape.inputs));
    const Grid x = random(shape.rows, shape.inputs, activation());
    const Grid weight = random(shape.outputs, shape.inputs, activation(), 0.1);
    const bool biased = shape.rows % 3 != 0;
    const Grid bias = biased ? random(1, shape.outputs, activation()) : Grid(1, shape.outputs);
    const Matrix& matrix = device().matrix(weight, activation());
    for (const DType out_type : sum_types()) {
      const TensorView sum = device().blank(shape.rows, shape.outputs, out_type);
      device()->linear(device().put(x, activation(), kAligned), matrix,
                       biased ? device().put_floats(bias) : nullptr, sum);
      EXPECT_TRUE(
          within(device().get(sum), stored_as(out_type, reference::linear(x, weight, bias))));
    }
  }
}

TEST_P(Ops, GatesAGemm) {
  std::vector<Gemm> shapes(kProducts.begin(), kProducts.end());
  shapes.insert(shapes.end(), {{3, 33, 5}, {2, 16, 0}, {0, 16, 4}});
  for (const Gemm& shape : shapes) {
    SCOPED_TRACE(fmt::format("{} rows of {} inputs", shape.rows, shape.inputs));
    const Grid x = random(shape.rows, shape.inputs, activation());
    const Grid weight = random(2 * shape.outputs, shape.inputs, activation(), 0.1);
    const bool biased = shape.rows % 2 != 0;
    const Grid bias = biased ? random(1, weight.rows, activation()) : Grid(1, weight.rows);
    const TensorView out = device().blank(shape.rows, shape.outputs, activation(), kAligned);
    device()->gated_linear(device().put(x, activation(), kAligned),
                           device().matrix(weight, activation()),
                           biased ? device().put_floats(bias) : nullptr,
                           device().blank(shape.rows, weight.rows, activation(), kAligned), out);
    const Bounded both = stored_as(activation(), reference::linear(x, weight, bias));
    EXPECT_TRUE(within(device().get(out), stored_as(activation(), reference::gated(both))));
  }
}

TEST_P(Ops, AddsAndNormalisesAlignedRows) {
  constexpr float kEpsilon = 0.1F;
  for (const DType out_type : sum_types()) {
    for (const int64_t cols : {8, 264, 3584, 8192, 8200}) {
      SCOPED_TRACE(fmt::format("{} sums of {}", cols, name_of(out_type)));
      const bool biased = cols % 16 != 0;
      const Grid sum = random(3, cols, out_type);
      const Grid before = random(3, cols, DType::kFloat32);
      const Grid bias = biased ? random(1, cols, DType::kFloat32) : Grid(1, cols);
      const Grid weight = random(1, cols, DType::kFloat32);
      const TensorView residual = device().put(before, DType::kFloat32, kAligned / 2);
      const TensorView out = device().blank(3, cols, activation(), kAligned);
      device()->add_and_norm(device().put(sum, out_type, kAligned),
                             biased ? device().put_floats(bias) : nullptr, residual,
                             device().put_floats(weight), kEpsilon, out);
      const Grid after = device().get(residual);
      EXPECT_TRUE(within(after, reference::add(before, sum, bias)));
      EXPECT_TRUE(within(device().get(out),
                         stored_as(activation(), reference::rms_norm(after, weight, kEpsilon))));
    }
  }
}

TEST_P(Ops, AddsBothTermsOfAnAllReduceBeforeTheNorm) {
  for (const int margin : kMargins) {
    const Grid first = random(3, 264, activation());
    const Grid second = random(3, 264, activation());
    Grid sum = first;
    for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += second.values[i];
    const TensorView residual = device().put(Grid(3, 264), DType::kFloat32, kAligned / 2);
    device()->add_and_norm(
        {device().put(first, activation(), kAligned), device().put(second, activation(), margin)},
        nullptr, residual, device().put_floats(Grid(1, 264, 1)), 0.1F,
        device().blank(3, 264, activation(), kAligned));
    EXPECT_TRUE(within(device().get(residual), stored_as(DType::kFloat32, exactly(sum))));
  }
}

TEST_P(Ops, PaddingTouchesNoState) {
  if (!device()->info().graphs) GTEST_SKIP() << "only a backend with graphs is given padding";
  constexpr int kDim = 64;
  const Chunk padding{.slot = -1, .tokens = {0}, .logit_rows = {0}};
  const Batch batch = device().batch({{.tokens = {5}, .pages = {0}, .logit_rows = {0}}, padding});
  const Grid heads = random(2, 3 * kDim, activation());
  const TensorView qkv = device().put(heads, activation(), kAligned);
  KvCache cache{.type = activation(), .kv_heads = 1, .head_dim = kDim};
  cache.data = device().poisoned(cache.page_bytes());
  const TensorView out = device().blank(2, kDim, activation(), kAligned);
  device()->rotate_and_store(batch, qkv, {device().put_floats(Grid(1, kDim / 2)), 1}, cache);
  device()->attend(batch, qkv.slice_cols({0, kDim}), {device().put(std::vector{0, 1}), 1}, cache, 1,
                   out);
  Grid expected(2, kDim);  // a lone token attends to its own value
  expected.paste(0, 0, heads.slice({0, 1}, {2 * kDim, 3 * kDim}));
  EXPECT_TRUE(identical(device().get(out), expected));

  int32_t* outputs = device().put(std::vector{-7, -7});  // slots -1 and 0
  const SamplerState state{.last_output = outputs + 1, .vocab_size = 3};
  Grid logits(2, 3);
  logits.at(0, 2) = 1;
  Proposal* proposals = device().put(std::vector<Proposal>(2));
  device()->record_history(batch, state);
  device()->propose(batch, state, device().put(logits, DType::kFloat32), 0,
                    device().blank(2, 3, DType::kFloat32), proposals);
  device()->decide(batch, state, proposals, nullptr, 1, device().put(std::vector<SampledToken>(2)));
  EXPECT_THAT(device().get(outputs, 2), testing::ElementsAre(-7, 2));
}

TEST_P(Ops, AGraphRunsOnlyWhenReplayedAndReadsNewInputs) {
  if (!device()->info().graphs) GTEST_SKIP() << "this backend has no graphs";
  for (const int64_t rows : {2, 12}) {  // the second goes to cuBLAS
    const Grid weight = random(24, 64, activation());
    const Matrix& matrix = device().matrix(weight, activation());
    const TensorView input = device().put(Grid(rows, 64, 1), activation(), kAligned);
    const TensorView sum = device().blank(rows, 24, DType::kFloat32, kAligned);
    const auto enqueue = [&] { device()->linear(input, matrix, nullptr, sum); };
    enqueue();
    device()->zero(sum);
    const std::unique_ptr<Graph> graph = device()->capture(enqueue);
    EXPECT_TRUE(identical(device().get(sum), Grid(rows, 24)));
    for (int replay = 0; replay < 2; ++replay) {
      const Grid x = random(rows, 64, activation());
      device()->copy(device().put(x, activation()), input);
      graph->replay();
      EXPECT_TRUE(within(device().get(sum), reference::linear(x, weight, Grid(1, 24))));
    }
  }
}

TEST_P(Ops, OutlivesAFailedCapture) {
  if (!device()->info().graphs) GTEST_SKIP() << "this backend has no graphs";
  const TensorView view = device().put(Grid(1, 4, 1), DType::kFloat32);
  const auto enqueue = [&] {
    device()->zero(view);
    throw std::runtime_error("an op failed");
  };
  EXPECT_THROW(device()->capture(enqueue), std::runtime_error);
  EXPECT_TRUE(identical(device().get(view), Grid(1, 4, 1)));
}

}  // namespace
}  // namespace tandem::test
