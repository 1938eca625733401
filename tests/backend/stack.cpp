#include "tests/backend/stack.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace tandem::test {
namespace {

/// The root mean square of all finite codes.
constexpr double kCodeSpread = 100;

/// With a code's four significant bits, these four make bfloat16's eight.
float to_four_bits(double value) {
  const double unit = std::ldexp(1, std::ilogb(value) - 3);
  return static_cast<float>(std::round(value / unit) * unit);
}

Stack random_groups(std::mt19937& random, const MatrixFormat& format, double spread,
                    double density) {
  const WeightFormat& weight = format.weight;
  const int levels = 1 << bits_of(weight.type);
  std::uniform_real_distribution<double> octaves(-1.5, 1.5);
  std::bernoulli_distribution present(density);
  Stack stack{format};
  for (int64_t group = 0; group < format.scale_count(); ++group) {
    const double slack = std::exp2(octaves(random));
    const double step = 2.5 * spread / levels * slack;
    // An 8-bit code takes all of bfloat16's bits.
    stack.scales.push_back(weight.type == DType::kFloat4  ? to_four_bits(slack)
                           : weight.type == DType::kUInt4 ? to_four_bits(step)
                                                          : std::ldexp(1.0F, std::ilogb(step)));
    stack.zeros.push_back(weight.type == DType::kFloat4 ? 0 : random() % levels);
    for (int64_t col = 0; col < weight.scale_cols; ++col) {
      stack.codes.push_back(present(random) ? random() % levels : stack.zeros.back());
    }
  }
  for (int64_t row = 0; row < format.count * format.rows; ++row) {
    // Rows come in threes, as parts of a fused weight do.
    const int exponent = std::ilogb(spread / 3) + static_cast<int>(row / 3 % 2);
    stack.row_scales.push_back(weight.type == DType::kFloat4 ? std::ldexp(1.0F, exponent) : 1);
  }
  return grouped_stack(std::move(stack));
}

}  // namespace

Stack grouped_stack(Stack stack) {
  constexpr double kFloat4[] = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
  const MatrixFormat& format = stack.format;
  stack.values = Grid(format.count * format.rows, format.cols);
  for (size_t i = 0; i < stack.codes.size(); ++i) {
    const size_t group = i / format.weight.scale_cols;
    const double code = format.weight.type == DType::kFloat4 ? kFloat4[stack.codes[i]]
                                                             : stack.codes[i] - stack.zeros[group];
    stack.values.values[i] = code * stack.scales[group] * stack.row_scales[i / format.cols];
  }
  return stack;
}

double float8_value(uint8_t code) {
  const int exponent = code >> 3 & 15;
  const int fraction = code & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  const double magnitude =
      exponent == 0 ? std::ldexp(fraction / 8.0, -6) : std::ldexp(1 + fraction / 8.0, exponent - 7);
  return code >= 128 ? -magnitude : magnitude;
}

Stack float8_stack(const MatrixFormat& format, std::vector<uint8_t> codes,
                   std::vector<float> scales) {
  Grid values(format.count * format.rows, format.cols);
  const int64_t down = ceil_div(format.rows, format.weight.scale_rows);
  const int64_t across = ceil_div(format.cols, format.weight.scale_cols);
  for (int64_t row = 0; row < values.rows; ++row) {
    const int64_t band = row / format.rows * down + row % format.rows / format.weight.scale_rows;
    for (int64_t col = 0; col < values.cols; ++col) {
      values.at(row, col) = float8_value(codes[row * values.cols + col]) *
                            scales[band * across + col / format.weight.scale_cols];
    }
  }
  return {format, std::move(values), std::move(codes), std::move(scales)};
}

Stack random_stack(std::mt19937& random, const MatrixFormat& format, double density) {
  const double spread = 1 / std::sqrt(std::max(1.0, density * format.cols));
  if (format.weight.grouped()) return random_groups(random, format, spread, density);
  std::bernoulli_distribution present(density);
  if (format.weight.type != DType::kFloat8) {
    Grid values(format.count * format.rows, format.cols);
    std::normal_distribution<double> normal(0, spread);
    for (double& value : values.values) value = present(random) ? normal(random) : 0;
    return {format, rounded_to(DType::kFloat16, rounded_to(DType::kBFloat16, std::move(values)))};
  }
  std::vector<uint8_t> codes(format.count * format.rows * format.cols);
  for (uint8_t& code : codes) {
    if (!present(random)) continue;
    code = random() % 127;
    code |= random() & 128;
  }
  std::vector<float> scales(format.scale_count());
  std::uniform_real_distribution<double> octaves(-1.5, 1.5);
  for (float& scale : scales) {
    scale = to_four_bits(spread / kCodeSpread * std::exp2(octaves(random)));
  }
  return float8_stack(format, std::move(codes), std::move(scales));
}

OpLimits limits_for(int64_t rows, const std::vector<MatrixFormat>& formats) {
  OpLimits limits{.rows = rows, .head_dim = 64, .vocab_size = 1, .query_heads = 1};
  for (const MatrixFormat& format : formats) {
    limits.linear_inputs = std::max(limits.linear_inputs, format.cols);
    if (format.weight.grouped()) limits.grouped_types |= OpLimits::bit_of(format.weight.type);
    if (format.weight.quantized()) {
      limits.quantized_values = std::max(limits.quantized_values, format.rows * format.cols);
    }
  }
  return limits;
}

std::string describe(const MatrixFormat& format) {
  return fmt::format("{} of {} x {} in {}, scaled by {} x {}", format.count, format.rows,
                     format.cols, name_of(format.weight.type), format.weight.scale_rows,
                     format.weight.scale_cols);
}

}  // namespace tandem::test
