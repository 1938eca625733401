// Every GEMM, and the embedding, over 4- and 8-bit weights in groups.

#include <cmath>

#include "tests/backend/expert_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

TEST_P(Ops, KeepsGroupedWeightsAtTheirSize) {
  for (const WeightFormat& weight : kGroupedFormats) {
    const auto bytes = static_cast<double>(device()->create_matrix({96, 512, weight, 3})->bytes);
    EXPECT_EQ(bytes, 3 * weight.bytes(96, 512)) << name_of(weight.type);
  }
}

TEST_P(Ops, MultipliesGroupedWeights) {
  for (const WeightFormat& weight : kGroupedFormats) {
    // Past a chunk of the GEMV and a tile's rows, a lone group, and nothing.
    for (const MatrixFormat& format : {MatrixFormat{18, 512 + weight.scale_cols, weight},
                                       {134, weight.scale_cols, weight},
                                       {18, 0, weight}}) {
      SCOPED_TRACE(describe(format));
      const Stack stack = random_stack(random_, format);
      const Matrix& matrix = renew_device(limits_for(257, {format})).matrix(stack);
      for (const int64_t rows : {1, 7, 9, 33, 65, 257}) {
        if (rows > 33 && format.cols > 512) continue;
        const int margin = rows == 7 ? Device::kOddMargin : kAligned;
        const DType out_type = rows == 33 ? activation() : DType::kFloat32;
        const Grid x = random(rows, format.cols, activation());
        const Grid bias = rows > 1 ? random(1, format.rows, activation()) : Grid(1, format.rows);
        const TensorView input = device().put(x, activation(), margin);
        const float* biases = rows > 1 ? device().put_floats(bias) : nullptr;
        const Bounded expected = reference::linear(x, stack.values, bias);
        const TensorView sum = device().blank(rows, format.rows, out_type, margin);
        device()->linear(input, matrix, biases, sum);
        EXPECT_TRUE(within(device().get(sum), stored_as(out_type, expected))) << rows;
        if (rows > 33) continue;
        const TensorView gated = device().blank(rows, format.rows / 2, activation(), margin);
        device()->gated_linear(input, matrix, biases,
                               device().blank(rows, format.rows, activation(), margin), gated);
        EXPECT_TRUE(
            within(device().get(gated),
                   stored_as(activation(), reference::gated(stored_as(activation(), expected)))))
            << rows;
      }
    }
  }
}

/// Rounding a float16 scale to bfloat16 first would change a quarter of these.
TEST_P(Ops, RoundsAGroupedWeightOnlyOnce) {
  for (const DType type : {DType::kUInt4, DType::kUInt8}) {
    const MatrixFormat format{16, 32, {type, 1, 32, DType::kFloat16}};
    Stack stack = random_stack(random_, format);
    stack.scales = {};
    for (const double scale : random(1, format.rows, DType::kFloat16).values) {
      stack.scales.push_back(static_cast<float>(scale));
    }
    stack = grouped_stack(std::move(stack));
    const Matrix& matrix = renew_device(limits_for(288, {format})).matrix(stack);
    for (const int64_t rows : {32, 64, 288}) {
      Grid x(rows, format.cols);
      for (int64_t row = 0; row < rows; ++row) x.at(row, row % format.cols) = 1;
      const TensorView sum = device().blank(rows, format.rows, DType::kFloat32, kAligned);
      device()->linear(device().put(x, activation(), kAligned), matrix, nullptr, sum);
      const Grid weights = rounded_to(activation(), stack.values);
      EXPECT_TRUE(within(device().get(sum), exactly(reference::linear(exactly(x), weights).value)));
    }
  }
}

TEST_P(Ops, AddsGroupedExperts) {
  for (const WeightFormat& weight : kGroupedFormats) {
    const int64_t group = weight.scale_cols;
    const ExpertShape shape{std::max<int64_t>(group, 64),
                            std::max<int64_t>(group, 32),
                            {1, 3},
                            4,
                            2,
                            weight.type,
                            1,
                            group,
                            weight.scale_type};
    const ExpertLayer layer(shape, random_);
    for (const int64_t rows : {2, 65}) {
      renew_device(shape.limits(rows));
      EXPECT_TRUE(
          layer.matches(device(), layer.random_input(random_, rows, activation()), activation()));
    }
  }
}

TEST_P(Ops, EmbedsFromGroupedWeights) {
  for (const WeightFormat& weight : kGroupedFormats) {
    const Stack stack = random_stack(random_, {37, 2 * weight.scale_cols, weight});
    const std::vector<int32_t> tokens{100, 136, 99, 117, 137};
    Grid expected(std::ssize(tokens), stack.format.cols);
    for (const int64_t row : {0, 1, 3}) {
      expected.paste(row, 0, stack.values.slice_rows({tokens[row] - 100, tokens[row] - 99}));
    }
    const TensorView out = device().blank(expected.rows, expected.cols, DType::kFloat32);
    device()->embed(device().batch({{.tokens = tokens}}), {}, device().matrix(stack), 100, out);
    EXPECT_TRUE(within(device().get(out), exactly(expected))) << describe(stack.format);
  }
}

}  // namespace
}  // namespace tandem::test
