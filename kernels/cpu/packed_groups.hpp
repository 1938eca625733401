#pragma once

#include "core/quantized_rows.hpp"
#include "kernels/cpu/packed_matrix.hpp"

namespace tandem::cpu {

/// Where things lie in a block of a grouped PackedMatrix, which is one stream:
///
///     FP4's row scales [block_rows], then for each group:
///     scales [block_rows], an integer's zeros [block_rows], codes [words][block_rows]
///
/// A 32-bit word holds neighbouring columns of one row. Of eight 4-bit codes, the first four are
/// its bytes' low halves and the others their high halves, so a mask gives a dot product's operand.
struct GroupLayout {
  explicit GroupLayout(const PackedMatrix& matrix)
      : first_group(matrix.block_rows * matrix.format.row_scale_bytes()),
        zeros(matrix.block_rows * size_of(matrix.format.scale_type)),
        codes(matrix.block_rows * matrix.format.scale_and_zero_bytes()),
        group_bytes(codes +
                    matrix.block_rows * matrix.format.scale_cols * bits_of(matrix.type()) / 8) {}

  size_t first_group;  // from the block's start
  // From a group's start.
  size_t zeros;
  size_t codes;
  size_t group_bytes;
};

/// As `pack_rows` and `unpack_row`.
void pack_groups(const QuantizedRows& rows, int64_t first_row, const PackedMatrix& matrix);
void unpack_grouped_row(const PackedMatrix& matrix, int64_t row, float* out);

/// A run of an input row, rounded to 8 bits for integer dot products.
template <int Cols>
struct RoundedRun {
  int8_t values[Cols];
  float scale;
  float sum;  // of `values`, which a zero multiplies; NaN if an input is not finite
};

/// As many columns as 16-bit sums of products can take.
constexpr int rounded_run_cols(DType type) { return type == DType::kFloat4 ? 16 : 32; }

/// A run must lie within one group.
constexpr bool takes_rounded_inputs(const WeightFormat& format) {
  return format.grouped() && format.scale_cols >= rounded_run_cols(format.type);
}

}  // namespace tandem::cpu
