#pragma once

// Causal paged attention on tensor cores. `attend` in kernels.hpp takes what this does not serve.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "base/tensor_view.hpp"
#include "kernels/common/op_arguments.hpp"

namespace tandem::cuda {

/// Whether the head size is 64 or 128, and the cache and every row start on 16 bytes.
bool fast_attention_serves(TensorView queries, const KvCache& cache, TensorView out);

/// The size of `fast_attend`'s workspace, for any step of up to `max_rows` rows.
size_t fast_attention_workspace_bytes(int64_t max_rows, int64_t query_heads, int64_t head_dim,
                                      int sm_count);

/// Lets the kernels use their shared memory on the current device. Call it once, outside a capture.
cudaError_t prepare_fast_attention();

/// The batch lists its sequences in the order of their rows.
///
/// A step with one row for each sequence takes at most two launches, whose shapes depend only on
/// the row count, the head counts and `sm_count`, so a graph can replay them on another batch.
/// A padding sequence (`slot < 0`) reads no page and gets zeros. `workspace` needs no clearing.
cudaError_t fast_attend(cudaStream_t stream, const Batch& batch, TensorView queries,
                        const HeadGroups& groups, const KvCache& cache, float scale, TensorView out,
                        void* workspace, int sm_count);

}  // namespace tandem::cuda
