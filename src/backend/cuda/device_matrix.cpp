#include "backend/cuda/device_matrix.hpp"

#include <bit>
#include <vector>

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
  const WeightFormat& weight = format.weight;
  const int64_t rows = format.count * format.rows;
  const size_t value_bytes = rows * format.cols * bits_of(type) / 8;
  const size_t row_scales_at =
      weight.quantized() ? round_up(value_bytes, sizeof(float)) : value_bytes;
  const size_t scales_at = row_scales_at + rows * weight.row_scale_bytes();
  const size_t zeros_at = scales_at + format.scale_count() * size_of(weight.scale_type);
  matrix->bytes = scales_at + format.scale_count() * weight.scale_and_zero_bytes();
  matrix->memory = queue.allocate(matrix->bytes);

  WeightStack& stack = matrix->stack;
  stack = {.data = matrix->memory.get(),
           .type = type,
           .count = static_cast<int32_t>(format.count),
           .rows = static_cast<int32_t>(format.rows),
           .cols = static_cast<int32_t>(format.cols)};
  if (format.weight.quantized()) {
    stack.scales = reinterpret_cast<float*>(matrix->memory.get() + row_scales_at);
    stack.group_scales = matrix->memory.get() + scales_at;
    stack.zeros = reinterpret_cast<uint8_t*>(matrix->memory.get() + zeros_at);
    stack.scale_type = weight.scale_type;
    stack.row_shift = std::countr_zero(static_cast<uint64_t>(format.weight.scale_rows));
    stack.col_shift = std::countr_zero(static_cast<uint64_t>(format.weight.scale_cols));
    stack.row_blocks = static_cast<int32_t>(ceil_div(format.rows, format.weight.scale_rows));
    stack.col_blocks = static_cast<int32_t>(ceil_div(format.cols, format.weight.scale_cols));
  }
  return matrix;
}

void upload_groups(Uploader& uploader, const Matrix& matrix, int64_t first_row,
                   const QuantizedRows& rows) {
  const WeightStack& stack = stack_of(matrix);
  uploader.write(
      static_cast<std::byte*>(stack.data) + first_row * stack.row_bytes(), DType::kUInt8,
      {const_cast<uint8_t*>(rows.codes), DType::kUInt8, rows.rows, stack.row_bytes(), rows.stride});
  const int64_t groups = stack.col_blocks;
  std::vector<float> scales(rows.rows * groups);
  std::vector<uint8_t> zeros(is_integer(stack.type) ? scales.size() : 0);
  for (int64_t row = 0; row < rows.rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t from = rows.group_at(row, group << stack.col_shift);
      scales[row * groups + group] = rows.scales[from];
      if (!zeros.empty()) zeros[row * groups + group] = rows.zeros[from];
    }
  }
  uploader.write(
      static_cast<std::byte*>(stack.group_scales) + first_row * groups * size_of(stack.scale_type),
      stack.scale_type, TensorView::dense(scales.data(), DType::kFloat32, rows.rows, groups));
  if (is_integer(stack.type)) {
    uploader.write(stack.zeros + first_row * groups, zeros.data(), zeros.size());
  } else {
    scales.assign(rows.rows, rows.tensor_scale);
    uploader.write(stack.scales + first_row, scales.data(), rows.rows * sizeof(float));
  }
}

const WeightStack& stack_of(const Matrix& matrix) {
  return static_cast<const DeviceMatrix&>(matrix).stack;
}

}  // namespace tandem::cuda
