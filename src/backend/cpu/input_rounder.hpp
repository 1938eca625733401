#pragma once

#include "backend/cpu/workers.hpp"
#include "core/arena.hpp"
#include "kernels/cpu/packed_groups.hpp"

namespace tandem {

/// Rounds a GEMM's input, once for all threads, where the processor has dot products for that:
/// to 8 bits for grouped weights, and to bfloat16 for weights of that type.
class InputRounder {
 public:
  InputRounder() = default;
  /// `precision` is what --dtype settles on. Under kFloat32 nothing is rounded.
  InputRounder(DType precision, int64_t rows, int64_t cols, Arena& arena)
      : precision_(precision), scratch_(arena.take<std::byte>(rows * row_bytes(cols))) {}

  /// `x` as `multiply` takes it with such a weight. It lasts until the next call.
  TensorView operator()(Workers& workers, const cpu::PackedMatrix& weight, TensorView x) const {
    const cpu::VectorKernels& kernels = workers.kernels();
    if (precision_ == DType::kFloat32) return x;
    if (kernels.round_row != nullptr && cpu::takes_rounded_inputs(weight.format)) {
      const TensorView bytes{scratch_, DType::kInt8, x.rows, x.cols, row_bytes(x.cols)};
      workers.for_rows(
          x, [&](int64_t row) { kernels.round_row(x.row<float>(row), weight, bytes.row(row)); });
      return bytes;
    }
    if (!kernels.takes_bfloat16 || precision_ != DType::kBFloat16 || weight.type() != precision_)
      return x;
    const TensorView halves{scratch_, precision_, x.rows, x.cols, row_bytes(x.cols) / 2};
    workers.for_rows(x, [&](int64_t row) {
      convert(x.row(row), x.type, halves.row(row), halves.type, x.cols);
      if (x.cols % 2 != 0) halves.row<uint16_t>(row)[x.cols] = 0;
    });
    return halves;
  }

 private:
  /// An odd number of cache lines keeps rows out of one another's cache sets.
  static int64_t row_bytes(int64_t cols) {
    return cols == 0 ? 0 : (ceil_div(2 * cols, 64) | 1) * 64;
  }

  DType precision_ = DType::kFloat32;
  std::byte* scratch_ = nullptr;
};

}  // namespace tandem
