#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "core/range.hpp"

namespace tandem {

/// What a code stands for, before its scale. `zero` is that of an integer.
float value_of_code(DType type, int code, int zero);

/// Rows of a quantised weight in host memory that someone else owns. A value is
/// (code − zero) × scale × tensor_scale.
struct QuantizedRows {
  DType type;
  int64_t rows;
  int64_t cols;
  const uint8_t* codes;  // of any alignment; of two in a byte, the even column's is the low one
  int64_t stride;        // bytes from one row to the next

  int64_t group;         // the columns that share a scale and a zero
  int64_t phase;         // how many columns of the first group precede these rows
  const float* scales;   // [rows, groups()]
  const uint8_t* zeros;  // likewise, of integers only
  float tensor_scale = 1;

  int64_t groups() const { return ceil_div(phase + cols, group); }
  int64_t group_at(int64_t row, int64_t col) const {
    return row * groups() + (phase + col) / group;
  }
  const uint8_t* row(int64_t index) const { return codes + index * stride; }
  int code(int64_t at, int64_t col) const {
    return bits_of(type) == 8 ? row(at)[col] : row(at)[col / 2] >> col % 2 * 4 & 15;
  }

  QuantizedRows slice_rows(Range range) const;
  void dequantize(int64_t row, float* out) const;
};

}  // namespace tandem
