#pragma once

#include <memory>

#include "backend/cuda/uploader.hpp"
#include "kernels/cuda/weight_stack.hpp"

namespace tandem::cuda {

/// Uninitialised rows of `type`, which cuBLAS and the kernels all read, and their scales and zeros.
std::unique_ptr<Matrix> make_device_matrix(Queue& queue, const MatrixFormat& format, DType type);

/// Backend::write_groups.
void upload_groups(Uploader& uploader, const Matrix& matrix, int64_t first_row,
                   const QuantizedRows& rows);

/// `matrix` is one of those.
const WeightStack& stack_of(const Matrix& matrix);

}  // namespace tandem::cuda
