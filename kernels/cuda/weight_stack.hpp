#pragma once

#include <cstdint>

#include "core/tensor_view.hpp"
#include "core/weight_format.hpp"

namespace tandem::cuda {

/// A Matrix as kernels see it: [count, rows, cols] with no gaps, in the activation type or as
/// codes. Of two codes in a byte, the even column's is the low one.
struct WeightStack {
  void* data;
  DType type;
  int32_t count;
  int32_t rows;
  int32_t cols;
  // Of codes only. A scale covers 2^row_shift x 2^col_shift values.
  float* scales;  // FP8's [count, row_blocks, col_blocks], or FP4's for each row
  int32_t row_shift;
  int32_t col_shift;
  int32_t row_blocks;
  int32_t col_blocks;
  // Of grouped codes, [count × rows, col_blocks].
  void* group_scales;
  uint8_t* zeros;
  DType scale_type;

  bool quantized() const { return WeightFormat(type).quantized(); }
  bool grouped() const { return WeightFormat(type).grouped(); }
  int64_t row_bytes() const { return int64_t{cols} * bits_of(type) / 8; }
  /// The rows of all weights, unless they are grouped.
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
