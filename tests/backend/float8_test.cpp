// Every product, over FP8 weights.

#include <cmath>

#include "tests/backend/expert_layer.hpp"
#include "tests/backend/latent_layer.hpp"
#include "tests/backend/ops.hpp"

namespace tandem::test {
namespace {

MatrixFormat float8(int64_t rows, int64_t cols, int64_t scale_rows = 128, int64_t scale_cols = 128,
                    int64_t count = 1) {
  return {rows, cols, {DType::kFloat8, scale_rows, scale_cols}, count};
}

/// Blocks as published, with ragged ends; finer ones, as a shard that begins within a block has;
/// and empty matrices.
const MatrixFormat kFormats[] = {float8(256, 256),        float8(136, 656),
                                 float8(130, 131),        float8(2, 1),
                                 float8(72, 208, 64, 32), float8(40, 144, 16, 16),
                                 float8(38, 80, 128, 8),  float8(38, 144, 8, 128),
                                 float8(34, 48, 1, 64),   float8(34, 48, 32, 1),
                                 float8(18, 23, 2, 4),    float8(6, 16, 4, 2),
                                 float8(18, 0),           float8(0, 16)};

TEST_P(Ops, KeepsFloat8AtItsSizeOnDisk) {
  EXPECT_EQ(device()->matrix_type(DType::kFloat8), DType::kFloat8);
  for (const MatrixFormat& format : {float8(576, 1024), float8(512, 128, 128, 128, 3)}) {
    const size_t on_disk = format.count * format.rows * format.cols + 4 * format.scale_count();
    const size_t bytes = device()->create_matrix(format)->bytes;
    EXPECT_GE(bytes, on_disk);
    EXPECT_LE(bytes, on_disk * 21 / 20);
  }
}

TEST_P(Ops, DequantizesEveryFloat8Code) {
  const MatrixFormat format = float8(16, 16);
  std::vector<uint8_t> codes(256);
  for (int code = 0; code < 256; ++code) codes[code] = code % 128 == 127 ? 0 : code;
  const Stack stack = float8_stack(format, codes, {0.7310586F});
  const Matrix& matrix = renew_device(limits_for(16, {format})).matrix(stack);
  // Each row of the input picks out one column. A GPU may round the weight to its activation type.
  for (const Range picked : {Range{0, 1}, {1, 3}, {3, 8}, {8, 16}, {0, 16}}) {
    Grid x(picked.size(), 16);
    for (int64_t row = 0; row < x.rows; ++row) x.at(row, picked.begin + row) = 1;
    const Grid expected = reference::linear(exactly(x), stack.values).value;
    const TensorView sum = device().blank(x.rows, 16, DType::kFloat32, Device::kAlignedMargin);
    device()->linear(device().put(x, activation(), Device::kAlignedMargin), matrix, nullptr, sum);
    EXPECT_TRUE(
        within(device().get(sum),
               on_cpu() ? exactly(rounded_to(DType::kFloat32, expected))
                        : stored_as(DType::kFloat32, stored_as(activation(), exactly(expected)))));
  }
}

TEST_P(Ops, MultipliesFloat8) {
  for (const MatrixFormat& format : kFormats) {
    SCOPED_TRACE(describe(format));
    const Stack stack = random_stack(random_, format);
    const Matrix& matrix = renew_device(limits_for(19, {format})).matrix(stack);
    for (const int64_t rows : {1, 2, 7, 8, 19}) {
      const int margin = rows == 7 ? Device::kOddMargin : Device::kAlignedMargin;
      const DType out_type = rows % 2 == 0 ? DType::kFloat32 : activation();
      const bool biased = rows > 1;
      const Grid x = random(rows, format.cols, activation());
      const Grid bias = biased ? random(1, format.rows, activation()) : Grid(1, format.rows);
      const TensorView sum = device().blank(rows, format.rows, out_type, margin);
      device()->linear(device().put(x, activation(), margin), matrix,
                       biased ? device().put_floats(bias) : nullptr, sum);
      EXPECT_TRUE(
          within(device().get(sum), stored_as(out_type, reference::linear(x, stack.values, bias))));
    }
  }
}

TEST_P(Ops, GatesAFloat8Gemm) {
  for (const MatrixFormat& format : kFormats) {
    SCOPED_TRACE(describe(format));
    const Stack stack = random_stack(random_, format);
    const Matrix& matrix = renew_device(limits_for(9, {format})).matrix(stack);
    for (const int64_t rows : {1, 9}) {
      const auto blank = [&](int64_t cols) {
        return device().blank(rows, cols, activation(), Device::kAlignedMargin);
      };
      const Grid x = random(rows, format.cols, activation());
      const TensorView out = blank(format.rows / 2);
      device()->gated_linear(device().put(x, activation(), Device::kAlignedMargin), matrix, nullptr,
                             blank(format.rows), out);
      const Bounded both = stored_as(activation(), reference::linear(exactly(x), stack.values));
      EXPECT_TRUE(within(device().get(out), stored_as(activation(), reference::gated(both))));
    }
  }
}

TEST_P(Ops, MultipliesEachHeadByFloat8) {
  for (const MatrixFormat& format :
       {float8(512, 128, 128, 128, 2), float8(128, 512, 128, 128, 2), float8(64, 32, 64, 16, 3),
        float8(37, 21, 4, 1, 3), float8(64, 32, 128, 128, 0)}) {
    const Stack stack = random_stack(random_, format);
    for (const int64_t rows : {1, 11}) {
      EXPECT_TRUE(per_head_linear_matches(stack, rows, 32, Device::kAlignedMargin));
    }
  }
}

TEST_P(Ops, AttendsThroughFloat8Projections) {
  const MlaShape shape{3,  128, 32, 32, 48, attention_storages(activation()).back(), DType::kFloat8,
                       64, 16};
  MlaLayer layer(renew_device(shape.limits(18)), shape, {19}, random_);
  EXPECT_TRUE(layer.step_matches(MlaLayer::Op::kAttendLatent, {{0, {0, 18}}}));
  EXPECT_TRUE(layer.step_matches(MlaLayer::Op::kAttendLatent, {{0, {18, 19}}}));
}

TEST_P(Ops, AddsFloat8Experts) {
  for (const ExpertShape& shape : {ExpertShape{256, 128, {0, 3}, 3, 2, DType::kFloat8, 128, 128},
                                   {144, 136, {1, 3}, 4, 2, DType::kFloat8, 128, 128},
                                   {80, 48, {0, 4}, 4, 2, DType::kFloat8, 16, 32},
                                   {64, 24, {2, 5}, 6, 3, DType::kFloat8, 8, 8},
                                   {51, 7, {0, 3}, 3, 2, DType::kFloat8, 1, 2},
                                   {48, 16, {0, 3}, 3, 2, DType::kFloat8, 4, 1},
                                   {64, 0, {0, 3}, 3, 2, DType::kFloat8, 128, 128}}) {
    const ExpertLayer layer(shape, random_);
    for (const int64_t rows : {1, 27}) {
      renew_device(shape.limits(rows));
      EXPECT_TRUE(
          layer.matches(device(), layer.random_input(random_, rows, activation()), activation()));
    }
  }
}

}  // namespace
}  // namespace tandem::test
