#pragma once

// The kernels of MLA. Backend states what each one computes.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/tensor_view.hpp"
#include "kernels/common/op_arguments.hpp"
#include "kernels/cuda/multiprocessors.hpp"
#include "kernels/cuda/weight_stack.hpp"
#include "kernels/cuda/workspaces.hpp"

namespace tandem::cuda {

inline constexpr int kMaxLatentDim = 512;
inline constexpr int kMaxRotaryDim = 64;

constexpr bool has_mla_kernels(int64_t latent_dim, int64_t rotary_dim) {
  return (latent_dim == 64 || latent_dim == 128 || latent_dim == kMaxLatentDim) &&
         (rotary_dim == 32 || rotary_dim == kMaxRotaryDim);
}

/// The arguments of Backend::rotate_and_store_latent.
struct LatentStore {
  Batch batch;
  TensorView queries;
  int heads;
  TensorView keys;
  MlaRotation rotation;
  KvCache cache;
};

cudaError_t rotate_and_store_latent(cudaStream_t stream, const LatentStore& op);

// GEMVs that spare a decode step a launch each. Their weights are not grouped, and `gemv_serves`
// them.

inline constexpr int kMostNormedCols = 2048;

/// Backend::normed_linear. `norm_weight` starts on 16 bytes.
cudaError_t normed_gemv(cudaStream_t stream, TensorView activation, const float* norm_weight,
                        float epsilon, const WeightStack& weight, TensorView out, int sm_count);

/// `op`, beside Backend::per_head_linear of its queries, which reads only what is not turned.
cudaError_t rotate_and_absorb(cudaStream_t stream, const LatentStore& op,
                              const WeightStack& weights, TensorView absorbed, int sm_count);

/// The plain kernel, which takes views of any stride.
cudaError_t attend_absorbed(cudaStream_t stream, const Batch& batch, TensorView absorbed,
                            TensorView queries, const KvCache& cache, float scale, TensorView out);

/// Whether the cache and every row start on 16 bytes, and every rotary query on 4.
bool fast_mla_serves(TensorView absorbed, TensorView queries, const KvCache& cache, TensorView out);

/// Lets the kernels use their shared memory on the current device. Call it once, outside a capture.
cudaError_t prepare_fast_mla();

/// On tensor cores, with the promises that `fast_attend` makes about graphs and padding. It leaves
/// out a sequence of more than `most_rows`, which is at least 64.
cudaError_t fast_attend_absorbed(cudaStream_t stream, const Batch& batch, TensorView absorbed,
                                 TensorView queries, const KvCache& cache, float scale,
                                 TensorView out, void* workspace, Multiprocessors sms,
                                 int most_rows = INT32_MAX);

cudaError_t rotate_and_store_index(cudaStream_t stream, const Batch& batch, TensorView queries,
                                   TensorView keys, const Indexer& indexer);

/// Fills `workspace` with a batch that has a sequence for each of `rows`, whose context is the
/// tokens that the indexer chooses for it. The views hold all the rows of `batch`.
cudaError_t choose_tokens(cudaStream_t stream, const Batch& batch, Range rows, TensorView queries,
                          TensorView weights, const Indexer& indexer,
                          const IndexWorkspace& workspace, int sm_count);

}  // namespace tandem::cuda
