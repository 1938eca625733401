#include "kernels/cpu/packed_matrix.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace tandem::cpu {
namespace {

/// Columns packed at a time: few enough that their part of a block stays in the L1 cache.
constexpr int64_t kStripCols = 256;
/// FP8 is packed in squares of this side, a 64-bit word to a row.
constexpr int kSquare = 8;

std::byte* address_of(const PackedMatrix& matrix, int64_t row, int64_t col) {
  const int64_t in_run = col % matrix.run();
  return matrix.block(row / matrix.block_rows) + (col - in_run) * matrix.column_bytes() +
         (row % matrix.block_rows * matrix.run() + in_run) * size_of(matrix.type());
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

/// Exchanges the off-diagonal quarters of each square of 2 × Size bytes, where a word is a row.
template <int Size>
void swap_quarters(uint64_t (&rows)[kSquare]) {
  constexpr uint64_t kLow = ~uint64_t{0} / ((uint64_t{1} << 8 * Size) + 1);
#pragma GCC unroll 8
  for (int row = 0; row < kSquare; ++row) {
    if ((row & Size) != 0) continue;
    const uint64_t change = (rows[row] >> 8 * Size ^ rows[row + Size]) & kLow;
    rows[row] ^= change << 8 * Size;
    rows[row + Size] ^= change;
  }
}

/// Not zero if any byte is FP8's NaN, whose seven ones alone carry into the top bit.
uint64_t nan_codes(uint64_t codes) {
  constexpr uint64_t kOnes = 0x0101'0101'0101'0101;
  return ((codes & 0x7f * kOnes) + kOnes) & 0x80 * kOnes;
}

/// Transposes whole squares in registers, and the edges byte by byte.
void pack_float8_strip(TensorView strip, std::byte* to, const PackedMatrix& matrix) {
  static_assert(std::endian::native == std::endian::little);
  const size_t step = matrix.column_bytes();
  const int64_t whole_rows = strip.rows / kSquare * kSquare;
  const int64_t whole_cols = strip.cols / kSquare * kSquare;
  uint64_t nans = 0;
  for (int64_t top = 0; top < whole_rows; top += kSquare) {
    for (int64_t left = 0; left < whole_cols; left += kSquare) {
      uint64_t square[kSquare];
#pragma GCC unroll 8
      for (int i = 0; i < kSquare; ++i) std::memcpy(&square[i], strip.row(top + i) + left, kSquare);
      swap_quarters<1>(square);
      swap_quarters<2>(square);
      swap_quarters<4>(square);
#pragma GCC unroll 8
      for (int i = 0; i < kSquare; ++i) {
        nans |= nan_codes(square[i]);
        std::memcpy(to + (left + i) * step + top, &square[i], kSquare);
      }
    }
  }
  for (int64_t row = 0; row < strip.rows; ++row) {
    for (int64_t col = row < whole_rows ? whole_cols : 0; col < strip.cols; ++col) {
      nans |= nan_codes(strip.row<uint8_t>(row)[col]);
      to[col * step + row] = strip.row(row)[col];
    }
  }
  if (nans != 0) std::atomic_ref(matrix.nan_flag()) = true;
}

void pack_strip(TensorView strip, int64_t row, int64_t col, const PackedMatrix& matrix) {
  if (matrix.type() == DType::kFloat8) {
    return pack_float8_strip(strip, address_of(matrix, row, col), matrix);
  }
  const size_t bytes = strip.cols * size_of(matrix.type());
  const size_t step = matrix.run() * matrix.column_bytes();
  for (int64_t i = 0; i < strip.rows; ++i) {
    std::byte converted[kStripCols * sizeof(float)];
    const std::byte* from = strip.row(i);
    if (strip.type != matrix.type()) {
      convert(from, strip.type, converted, matrix.type(), strip.cols);
      from = converted;
    }
    std::byte* to = address_of(matrix, row + i, col);
    matrix.type() == DType::kFloat16 ? scatter<2>(from, bytes, to, step)
                                     : scatter<4>(from, bytes, to, step);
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
    convert(from + col * matrix.column_bytes(), matrix.type(), out + col, DType::kFloat32,
            std::min(matrix.run(), matrix.cols - col));
  }
}

void transpose(const PackedMatrix& from, const PackedMatrix& to) {
  const int64_t run = from.run();
  for (int64_t top = 0; top < from.rows; top += from.block_rows) {
    const int64_t height = std::min(from.block_rows, from.rows - top);
    for (int64_t left = 0; left < from.cols; left += run) {
      float wide[2 * kMaxBlockRows];
      convert(address_of(from, top, left), from.type(), wide, DType::kFloat32,
              from.block_rows * run);
      for (int64_t i = 0; i < height && from.type() == DType::kFloat8; ++i) {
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
