#include "backend/cuda/device_matrix.hpp"

#include <bit>

namespace tandem::cuda {
namespace {

struct DeviceMatrix final : Matrix {
  Buffer memory;
  WeightStack stack;
};

}  // namespace

std::unique_ptr<Matrix> make_device_matrix(Queue& queue, const MatrixFormat& format, DType type) {
  auto matrix = std::make_unique<DeviceMatrix>();
  static_cast<MatrixFormat&>(*matrix) = format;
  const size_t value_bytes = format.count * format.rows * format.cols * size_of(type);
  const size_t scales_at =
      type == DType::kFloat8 ? round_up(value_bytes, sizeof(float)) : value_bytes;
  matrix->bytes = scales_at + format.scale_count() * sizeof(float);
  matrix->memory = queue.allocate(matrix->bytes);

  WeightStack& stack = matrix->stack;
  stack = {.data = matrix->memory.get(),
           .type = type,
           .count = static_cast<int32_t>(format.count),
           .rows = static_cast<int32_t>(format.rows),
           .cols = static_cast<int32_t>(format.cols)};
  if (type == DType::kFloat8) {
    stack.scales = reinterpret_cast<float*>(matrix->memory.get() + scales_at);
    stack.row_shift = std::countr_zero(static_cast<uint64_t>(format.scale_rows));
    stack.col_shift = std::countr_zero(static_cast<uint64_t>(format.scale_cols));
    stack.row_blocks = static_cast<int32_t>(ceil_div(format.rows, format.scale_rows));
    stack.col_blocks = static_cast<int32_t>(ceil_div(format.cols, format.scale_cols));
  }
  return matrix;
}

const WeightStack& stack_of(const Matrix& matrix) {
  return static_cast<const DeviceMatrix&>(matrix).stack;
}

}  // namespace tandem::cuda
