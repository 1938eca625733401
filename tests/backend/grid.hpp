#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <vector>

#include "core/dtype.hpp"
#include "core/range.hpp"

namespace tandem::test {

/// A host matrix of doubles.
struct Grid {
  Grid() = default;
  Grid(int64_t rows, int64_t cols, double fill = 0)
      : rows(rows), cols(cols), values(rows * cols, fill) {}

  double& at(int64_t row, int64_t col) { return values[row * cols + col]; }
  double at(int64_t row, int64_t col) const { return values[row * cols + col]; }
  Grid slice(Range row_range, Range col_range) const;
  Grid slice_rows(Range range) const { return slice(range, {0, cols}); }
  Grid slice_cols(Range range) const { return slice({0, rows}, range); }
  /// Overwrites the part that begins at (row, col).
  void paste(int64_t row, int64_t col, const Grid& part);

  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<double> values;
};

/// Exact results, and for each the most that a correct computation in fp32 can be off.
struct Bounded {
  Grid value;
  Grid error;

  Bounded slice_cols(Range range) const {
    return {value.slice_cols(range), error.slice_cols(range)};
  }
  void paste_cols(int64_t col, const Bounded& part) {
    value.paste(0, col, part.value);
    error.paste(0, col, part.error);
  }
};

Bounded exactly(const Grid& grid);

/// Widens the bounds by one rounding to `type`.
Bounded stored_as(DType type, Bounded bounded);

Grid rounded_to(DType type, Grid grid);

/// Normally distributed values that `type` holds exactly.
Grid random_grid(std::mt19937& random, int64_t rows, int64_t cols, DType type, double spread = 1);

/// Fails on NaN, and names the first value that is out of bounds.
testing::AssertionResult within(const Grid& actual, const Bounded& expected);

inline testing::AssertionResult identical(const Grid& actual, const Grid& expected) {
  return within(actual, exactly(expected));
}

}  // namespace tandem::test
