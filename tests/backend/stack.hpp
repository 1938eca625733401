#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "tests/backend/grid.hpp"

namespace tandem::test {

/// A Matrix's contents, on the host.
struct Stack {
  MatrixFormat format;
  Grid values;                 // [count × rows, cols]; of codes, what they stand for
  std::vector<uint8_t> codes;  // a byte each
  std::vector<float> scales;
  std::vector<uint8_t> zeros;
  std::vector<float> row_scales;  // of FP4

  Grid weight(int64_t index) const {
    return values.slice_rows(Range{index, index + 1}.scaled(format.rows));
  }
};

/// The number that an e4m3fn code stands for.
double float8_value(uint8_t code);

Stack float8_stack(const MatrixFormat& format, std::vector<uint8_t> codes,
                   std::vector<float> scales);

/// Each type of code with each type of scale, and each size of group.
inline constexpr WeightFormat kGroupedFormats[] = {
    {DType::kUInt4, 1, 32, DType::kFloat16}, {DType::kUInt4, 1, 128, DType::kBFloat16},
    {DType::kUInt4, 1, 16, DType::kFloat32}, {DType::kUInt8, 1, 64, DType::kFloat32},
    {DType::kUInt8, 1, 16, DType::kFloat16}, {DType::kFloat4, 1, 16, DType::kFloat8}};

/// Sets the values from the codes.
Stack grouped_stack(Stack stack);

/// Weights that keep a product's outputs about as large as its inputs, and that both 16-bit types
/// hold, so a backend may widen them to either. `density` is the share that is not zero.
Stack random_stack(std::mt19937& random, const MatrixFormat& format, double density = 1);

/// The least that ops on `rows` rows and these matrices may reserve.
OpLimits limits_for(int64_t rows, const std::vector<MatrixFormat>& formats);

std::string describe(const MatrixFormat& format);

}  // namespace tandem::test
