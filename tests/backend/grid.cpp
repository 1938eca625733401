#include "tests/backend/grid.hpp"

#include <algorithm>
#include <cmath>

namespace tandem::test {

Grid Grid::slice(Range row_range, Range col_range) const {
  Grid part(row_range.size(), col_range.size());
  for (int64_t row = 0; row < part.rows; ++row) {
    for (int64_t col = 0; col < part.cols; ++col) {
      part.at(row, col) = at(row_range.begin + row, col_range.begin + col);
    }
  }
  return part;
}

void Grid::paste(int64_t row, int64_t col, const Grid& part) {
  for (int64_t r = 0; r < part.rows; ++r) {
    for (int64_t c = 0; c < part.cols; ++c) at(row + r, col + c) = part.at(r, c);
  }
}

Bounded exactly(const Grid& grid) { return {grid, Grid(grid.rows, grid.cols)}; }

Bounded stored_as(DType type, Bounded bounded) {
  // Half a unit in the last place, and the floor that subnormal numbers put under that.
  const double relative = type == DType::kBFloat16  ? 0x1p-8
                          : type == DType::kFloat16 ? 0x1p-11
                                                    : 0x1p-24;
  const double absolute = type == DType::kFloat16 ? 0x1p-25 : 0x1p-126;
  for (size_t i = 0; i < bounded.error.values.size(); ++i) {
    double& error = bounded.error.values[i];
    error += std::max(relative * (std::abs(bounded.value.values[i]) + error), absolute);
  }
  return bounded;
}

Grid rounded_to(DType type, Grid grid) {
  std::vector<float> floats(grid.values.begin(), grid.values.end());
  std::vector<std::byte> stored(floats.size() * size_of(type));
  if (floats.empty()) return grid;
  convert(floats.data(), DType::kFloat32, stored.data(), type, floats.size());
  convert(stored.data(), type, floats.data(), DType::kFloat32, floats.size());
  grid.values.assign(floats.begin(), floats.end());
  return grid;
}

Grid random_grid(std::mt19937& random, int64_t rows, int64_t cols, DType type, double spread) {
  std::normal_distribution<double> normal(0, spread);
  Grid grid(rows, cols);
  for (double& value : grid.values) value = normal(random);
  return rounded_to(type, std::move(grid));
}

testing::AssertionResult within(const Grid& actual, const Bounded& expected) {
  if (actual.rows != expected.value.rows || actual.cols != expected.value.cols) {
    return testing::AssertionFailure() << "the shapes differ";
  }
  for (int64_t row = 0; row < actual.rows; ++row) {
    for (int64_t col = 0; col < actual.cols; ++col) {
      const double wanted = expected.value.at(row, col);
      const double bound = expected.error.at(row, col);
      if (std::isfinite(bound) && std::abs(actual.at(row, col) - wanted) <= bound) continue;
      return testing::AssertionFailure()
             << "(" << row << ", " << col << ") of " << actual.rows << " x " << actual.cols
             << " is " << actual.at(row, col) << ", not " << wanted << " +- " << bound;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace tandem::test
