#pragma once

#include <memory>

#include "backend/cuda/queue.hpp"
#include "kernels/cuda/weight_stack.hpp"

namespace tandem::cuda {

/// Uninitialised dense rows of `type`, which cuBLAS and the kernels all read, and their scales.
std::unique_ptr<Matrix> make_device_matrix(Queue& queue, const MatrixFormat& format, DType type);

/// `matrix` is one of those.
const WeightStack& stack_of(const Matrix& matrix);

}  // namespace tandem::cuda
