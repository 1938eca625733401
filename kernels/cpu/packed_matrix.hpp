#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/tensor_view.hpp"
#include "core/weight_format.hpp"

namespace tandem::cpu {

inline constexpr int64_t kMaxBlockRows = 32;

/// A weight arranged so that a GEMM reads it front to back, a vector of outputs at a time.
///
/// Rows are grouped in blocks two vectors high, each stored as [cols / run][block_rows][run].
/// `run` is 2 for bfloat16, where a shift and a mask widen both halves of a 32-bit lane, and
/// otherwise 1. Padding must be zero.
///
/// Under kFloat8 the blocks are followed by the scales, in the checkpoint's order, and then by a
/// byte that says whether any code is NaN. A GEMM reads that in place of testing each code.
///
/// Grouped weights have blocks of their own kind: see GroupLayout.
struct PackedMatrix {
  std::byte* data;
  WeightFormat format;
  int64_t rows;
  int64_t cols;
  int64_t block_rows;

  DType type() const { return format.type; }
  int64_t run() const { return type() == DType::kBFloat16 ? 2 : 1; }
  int64_t blocks() const { return ceil_div(rows, block_rows); }
  size_t column_bytes() const { return block_rows * size_of(type()); }
  size_t block_bytes() const {
    if (!format.grouped()) return round_up(cols, run()) * column_bytes();
    return block_rows * (format.row_scale_bytes() + cols * bits_of(type()) / 8 +
                         band(cols, format.scale_cols) * format.scale_and_zero_bytes());
  }
  std::byte* block(int64_t index) const { return data + index * block_bytes(); }

  int64_t scale_count() const {
    return type() == DType::kFloat8 ? (band(rows - 1, format.scale_rows) + 1) * scales_across() : 0;
  }
  float* scales() const { return reinterpret_cast<float*>(data + all_blocks_bytes()); }
  float scale(int64_t row, int64_t col) const {
    return scales()[band(row, format.scale_rows) * scales_across() + band(col, format.scale_cols)];
  }
  bool& nan_flag() const { return *reinterpret_cast<bool*>(scales() + scale_count()); }
  bool holds_nan() const { return type() == DType::kFloat8 && nan_flag(); }

  size_t bytes() const {
    const size_t trailer = type() == DType::kFloat8 ? scale_count() * sizeof(float) + 1 : 0;
    return all_blocks_bytes() + round_up(trailer, kAlignment);
  }
  /// The weight that is `index` further on, in a stack of them laid end to end.
  PackedMatrix stacked(int64_t index) const {
    PackedMatrix other = *this;
    other.data += index * bytes();
    return other;
  }

 private:
  static constexpr int64_t kAlignment = 64;

  /// Division by a power of two, rounding down.
  static int64_t band(int64_t index, uint64_t size) { return index >> std::countr_zero(size); }
  int64_t scales_across() const { return band(cols - 1, format.scale_cols) + 1; }
  size_t all_blocks_bytes() const { return round_up(blocks() * block_bytes(), kAlignment); }
};

/// Stores `rows`, of any type and alignment, as the matrix's rows from `first_row` on.
void pack_rows(TensorView rows, int64_t first_row, const PackedMatrix& matrix);

/// Of a dense matrix.
void unpack_row(const PackedMatrix& matrix, int64_t row, float* out);

/// Writes the transpose of `from`, scales applied, to the fp32 matrix `to`, but not its padding.
void transpose(const PackedMatrix& from, const PackedMatrix& to);

}  // namespace tandem::cpu
