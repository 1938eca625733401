#pragma once

#include <library_types.h>

#include <cstddef>

// Arrays of CUDA_R_32F, CUDA_R_16F or CUDA_R_16BF.

namespace tandem::emulator {

inline size_t bytes_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : 2; }

/// Reads `count` elements that lie `stride` elements apart.
void widen(const void* source, cudaDataType type, size_t stride, size_t count, float* target);

/// Rounds to nearest, ties to even.
void narrow(const float* source, size_t count, cudaDataType type, void* target);

/// The value of each bit pattern of a 16-bit type.
const float* values_of(cudaDataType type);

}  // namespace tandem::emulator
