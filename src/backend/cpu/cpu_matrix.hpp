#pragma once

#include "backend/backend.hpp"
#include "kernels/cpu/packed_matrix.hpp"

namespace tandem {

struct CpuMatrix final : Matrix {
  cpu::PackedMatrix first{};
};

/// One weight of a matrix that the CPU backend made.
inline cpu::PackedMatrix packed(const Matrix& matrix, int64_t index = 0) {
  return static_cast<const CpuMatrix&>(matrix).first.stacked(index);
}

}  // namespace tandem
