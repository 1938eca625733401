#pragma once

#include <cstddef>
#include <cstdint>

#include "base/tensor_view.hpp"

namespace tandem::cpu {

/// A weight arranged so that a product reads it front to back, a vector of outputs at a time.
///
/// Rows are grouped in blocks two vectors high, each stored as [cols / run][block_rows][run].
/// `run` is 2 for bfloat16, where a shift and a mask widen both halves of a 32-bit lane, and
/// otherwise 1. Padding must be zero.
struct PackedMatrix {
  std::byte* data;
  DType type;
  int64_t rows;
  int64_t cols;
  int64_t block_rows;

  int64_t run() const { return type == DType::kBFloat16 ? 2 : 1; }
  int64_t blocks() const { return ceil_div(rows, block_rows); }
  size_t column_bytes() const { return block_rows * size_of(type); }
  size_t block_bytes() const { return round_up(cols, run()) * column_bytes(); }
  size_t bytes() const { return blocks() * block_bytes(); }
  std::byte* block(int64_t index) const { return data + index * block_bytes(); }
};

/// Stores `rows`, of any type and alignment, as the matrix's rows from `first_row` on.
void pack_rows(TensorView rows, int64_t first_row, const PackedMatrix& matrix);

void unpack_row(const PackedMatrix& matrix, int64_t row, float* out);

}  // namespace tandem::cpu
