#pragma once

#include <cstdint>

#include "base/tensor_view.hpp"

namespace tandem::cuda {

/// A Matrix as kernels see it: [count, rows, cols] with no gaps, in the activation type or FP8.
struct WeightStack {
  void* data;
  DType type;
  int32_t count;
  int32_t rows;
  int32_t cols;
  // Of kFloat8 only. A scale covers 2^row_shift x 2^col_shift values.
  float* scales;  // [count, row_blocks, col_blocks]
  int32_t row_shift;
  int32_t col_shift;
  int32_t row_blocks;
  int32_t col_blocks;

  /// The rows of all weights.
  TensorView view() const { return TensorView::dense(data, type, int64_t{count} * rows, cols); }

  constexpr int64_t offset_of(int weight, int row) const {
    return (int64_t{weight} * rows + row) * cols;
  }
  /// Where the scales of a row begin.
  constexpr int first_scale(int weight, int row) const {
    return (weight * row_blocks + (row >> row_shift)) * col_blocks;
  }
};

}  // namespace tandem::cuda
