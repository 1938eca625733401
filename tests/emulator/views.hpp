#pragma once

#include "core/tensor_view.hpp"

namespace tandem::emulator {

/// From now on, a kernel that touches any other part of the allocation around `view` faults.
void confine_kernels_to(const TensorView& view);

}  // namespace tandem::emulator
