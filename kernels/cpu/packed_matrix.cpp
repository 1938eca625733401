#include "kernels/cpu/packed_matrix.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace tandem::cpu {
namespace {

/// Columns packed at a time: few enough that their part of a block stays in the L1 cache.
constexpr int64_t kStripCols = 256;

std::byte* address_of(const PackedMatrix& matrix, int64_t row, int64_t col) {
  const int64_t in_run = col % matrix.run();
  return matrix.block(row / matrix.block_rows) + (col - in_run) * matrix.column_bytes() +
         (row % matrix.block_rows * matrix.run() + in_run) * size_of(matrix.type);
}

template <size_t RunBytes>
void scatter(const std::byte* from, size_t bytes, std::byte* to, size_t step) {
#pragma GCC unroll 8
  for (size_t i = 0; i < bytes / RunBytes; ++i) {
    std::memcpy(to + i * step, from + i * RunBytes, RunBytes);
  }
  const size_t rest = bytes % RunBytes;
  if (rest != 0) std::memcpy(to + bytes / RunBytes * step, from + bytes - rest, rest);
}

bool has_nan_code(const uint8_t* codes, size_t count) {
  uint8_t carries = 0;  // only NaN's seven ones carry into the top bit
  for (size_t i = 0; i < count; ++i) carries |= (codes[i] & 0x7f) + 1;
  return carries >= 0x80;
}

void pack_strip(TensorView strip, int64_t row, int64_t col, const PackedMatrix& matrix) {
  const size_t bytes = strip.cols * size_of(matrix.type);
  const size_t step = matrix.run() * matrix.column_bytes();
  for (int64_t i = 0; i < strip.rows; ++i) {
    std::byte converted[kStripCols * sizeof(float)];
    const std::byte* from = strip.row(i);
    if (strip.type != matrix.type) {
      convert(from, strip.type, converted, matrix.type, strip.cols);
      from = converted;
    }
    std::byte* to = address_of(matrix, row + i, col);
    if (matrix.type == DType::kFloat8) {
      scatter<1>(from, bytes, to, step);
      if (has_nan_code(strip.row<uint8_t>(i), bytes)) std::atomic_ref(matrix.nan_flag()) = true;
    } else if (matrix.type == DType::kFloat16) {
      scatter<2>(from, bytes, to, step);
    } else {
      scatter<4>(from, bytes, to, step);
    }
  }
}

}  // namespace

void pack_rows(TensorView rows, int64_t first_row, const PackedMatrix& matrix) {
  for (int64_t begin = 0; begin < rows.rows;) {
    const int64_t block_end = round_up(first_row + begin + 1, matrix.block_rows) - first_row;
    const TensorView block = rows.slice_rows({begin, std::min(block_end, rows.rows)});
    for (int64_t col = 0; col < rows.cols; col += kStripCols) {
      pack_strip(block.slice_cols({col, std::min(col + kStripCols, rows.cols)}), first_row + begin,
                 col, matrix);
    }
    begin += block.rows;
  }
}

void unpack_row(const PackedMatrix& matrix, int64_t row, float* out) {
  const std::byte* from = address_of(matrix, row, 0);
  for (int64_t col = 0; col < matrix.cols; col += matrix.run()) {
    convert(from + col * matrix.column_bytes(), matrix.type, out + col, DType::kFloat32,
            std::min(matrix.run(), matrix.cols - col));
  }
}

void transpose(const PackedMatrix& from, const PackedMatrix& to) {
  const int64_t run = from.run();
  for (int64_t top = 0; top < from.rows; top += from.block_rows) {
    const int64_t height = std::min(from.block_rows, from.rows - top);
    for (int64_t left = 0; left < from.cols; left += run) {
      float wide[2 * kMaxBlockRows];
      convert(address_of(from, top, left), from.type, wide, DType::kFloat32, from.block_rows * run);
      for (int64_t i = 0; i < height && from.type == DType::kFloat8; ++i) {
        wide[i] *= from.scale(top + i, left);
      }
      for (int64_t col = left; col < std::min(left + run, from.cols); ++col) {
        auto* out = reinterpret_cast<float*>(address_of(to, col, top));
        for (int64_t i = 0; i < height; ++i) out[i * to.block_rows] = wide[i * run + col - left];
      }
    }
  }
}

}  // namespace tandem::cpu
