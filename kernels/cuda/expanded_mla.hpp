#pragma once

// The kernels of MLA in the expanded form, at the sizes of ExpandedMlaWorkspace. Between
// `gather_latents` and `attend_window`, a GEMM expands the window into keys and values.

#include <cuda_runtime_api.h>

#include "kernels/common/op_arguments.hpp"
#include "kernels/cuda/multiprocessors.hpp"
#include "kernels/cuda/weight_stack.hpp"
#include "kernels/cuda/workspaces.hpp"

namespace tandem::cuda {

/// One sequence's rows of some heads. The views are activations whose rows start on 16 bytes.
struct ExpandedChunk {
  TensorView queries;
  TensorView out;
  int start;  // the position of its first row
  int heads;
  int splits;  // of each window, between blocks
  float scale;
  void* partials;  // the softmax so far, [splits, heads, rows]
};

inline constexpr int kExpandedTileRows = 64;

/// Lets the kernel use its shared memory on the current device. Call it once, outside a capture.
cudaError_t prepare_expanded_mla();

/// Fills ExpandedMlaWorkspace::weights from the stacks of MlaWeights.
cudaError_t join_up_projection(cudaStream_t stream, const WeightStack& keys,
                               const WeightStack& values, TensorView to);

/// Copies the tokens from `first_token` on, of the sequence that has `pages`.
cudaError_t gather_latents(cudaStream_t stream, const KvCache& cache, const int32_t* pages,
                           int first_token, TensorView to);

/// Takes a window into the chunk's partial results. Windows come in order, from token 0.
/// `expanded` is [tokens, heads × (key + value)].
cudaError_t attend_window(cudaStream_t stream, const ExpandedChunk& chunk, int first_token,
                          TensorView latents, TensorView expanded, Multiprocessors sms);

/// Merges the partial results by log-sum-exp, into `chunk.out`.
cudaError_t merge_windows(cudaStream_t stream, const ExpandedChunk& chunk);

}  // namespace tandem::cuda
