#pragma once

// An all-reduce's terms as Int8Groups. `values` is a 16-bit view, and `which` are some of its
// groups, counted row by row. There are fewer than 2^31.

#include <cuda_runtime_api.h>

#include "core/int8_wire.hpp"

namespace tandem::cuda {

/// groups = those values, plus the groups `addend` unless that is null.
cudaError_t pack_int8(cudaStream_t stream, TensorView values, Range which, const Int8Group* addend,
                      Int8Group* groups);

/// values = first + second, each of which has all its groups. `second` may be null.
cudaError_t unpack_int8(cudaStream_t stream, const Int8Group* first, const Int8Group* second,
                        TensorView values);

}  // namespace tandem::cuda
