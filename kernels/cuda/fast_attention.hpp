#pragma once

// Causal paged attention on tensor cores. `attend` in kernels.hpp takes what this does not serve.

#include <cuda_runtime_api.h>

#include "core/tensor_view.hpp"
#include "kernels/common/op_arguments.hpp"
#include "kernels/cuda/multiprocessors.hpp"
#include "kernels/cuda/workspaces.hpp"

namespace tandem::cuda {

/// Whether the head size is 64, 128 or 256, and the cache and every row start on 16 bytes.
bool fast_attention_serves(TensorView queries, const KvCache& cache, TensorView out);

/// Lets the kernels use their shared memory on the current device. Call it once, outside a capture.
cudaError_t prepare_fast_attention();

/// The batch lists its sequences in the order of their rows.
///
/// A step with as many sequences as rows takes at most two launches, whose shapes depend only on
/// the row count, the head counts and `sms`, so a graph can replay them on another batch.
/// A padding sequence (`slot < 0`) reads no page and gets zeros. `workspace` needs no clearing.
cudaError_t fast_attend(cudaStream_t stream, const Batch& batch, TensorView queries,
                        const HeadGroups& groups, const KvCache& cache, float scale, TensorView out,
                        void* workspace, Multiprocessors sms);

}  // namespace tandem::cuda
