#pragma once

#include <cstdint>
#include <span>

#include "kernels/common/op_arguments.hpp"
#include "kernels/cpu/vector_kernels.hpp"

namespace tandem::cpu {

/// Backend::rotate_and_store for the one token at `position`, which lies in `page`.
void rotate_and_store(const VectorKernels& kernels, std::span<float> qkv, int32_t position,
                      int32_t page, const Rotation& rotation, const KvCache& cache);

/// The same for Backend::rotate_and_store_latent.
void rotate_and_store_latent(const VectorKernels& kernels, std::span<float> queries, int32_t heads,
                             float* key, int32_t position, int32_t page,
                             const MlaRotation& rotation, const KvCache& cache);

/// And for Backend::rotate_and_store_index.
void rotate_and_store_index(const VectorKernels& kernels, float* queries, float* key,
                            int32_t position, int32_t page, const Indexer& indexer);

/// Backend::route for one row.
void route(std::span<const float> logits, const Router& router, ExpertChoice* choices);

}  // namespace tandem::cpu
