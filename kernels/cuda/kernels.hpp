#pragma once

// The CUDA kernels behind the ops of Backend, which states what each one computes. They enqueue on
// `stream`, take views of any stride and do nothing when there is no work.

#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/batch.hpp"
#include "core/tensor_view.hpp"
#include "kernels/common/delta_rule.hpp"
#include "kernels/common/op_arguments.hpp"
#include "kernels/cuda/weight_stack.hpp"
#include "kernels/cuda/workspaces.hpp"

namespace tandem::cuda {

/// Head sizes are multiples of kHeadDimStep, up to kMaxHeadDim.
inline constexpr int kHeadDimStep = 32;
inline constexpr int kMaxHeadDim = 256;

/// to[i] = from[rows[i]] bit for bit, or from[i] if `rows` is null.
cudaError_t copy_rows(cudaStream_t stream, TensorView from, const int32_t* rows, TensorView to);

/// Sets every row of `to` to `values`, or to zero if that is null.
cudaError_t fill_rows(cudaStream_t stream, const float* values, TensorView to);

/// to = rows of a quantised weight, from `first_row` on. For a grouped one, `to` is in whole runs.
cudaError_t dequantize_rows(cudaStream_t stream, const WeightStack& weight, int64_t first_row,
                            TensorView to);

cudaError_t embed(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                  const WeightStack& table, DType activation, int64_t first_id, TensorView partial);

cudaError_t swiglu(cudaStream_t stream, TensorView gate, TensorView up, TensorView out);

cudaError_t gate(cudaStream_t stream, TensorView values, TensorView gates);

cudaError_t rms_norm(cudaStream_t stream, TensorView activation, const float* weight,
                     float epsilon);

cudaError_t add_and_norm(cudaStream_t stream, Addends partial, const float* bias,
                         TensorView residual, const float* weight, float epsilon,
                         TensorView activation);

cudaError_t rotate_and_store(cudaStream_t stream, const Batch& batch, TensorView qkv,
                             const Rotation& rotation, const KvCache& cache);

cudaError_t attend(cudaStream_t stream, const Batch& batch, TensorView queries,
                   const HeadGroups& groups, const KvCache& cache, float scale, TensorView out);

/// Head sizes are multiples of 16. Unless `chunked`, a prompt too runs token by token.
cudaError_t delta_rule(cudaStream_t stream, const Batch& batch, TensorView qkvz, TensorView ba,
                       const DeltaWeights& weights, const RecurrentCache& cache, TensorView scratch,
                       TensorView out, bool chunked);

cudaError_t record_history(cudaStream_t stream, const Batch& batch, const SamplerState& state);

cudaError_t propose(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                    TensorView logits, int64_t first_id, TensorView scores, Proposal* proposals,
                    void* workspace);

cudaError_t weigh(cudaStream_t stream, const Batch& batch, const Proposal* proposals, int shards,
                  TensorView scores, Masses* masses);

cudaError_t decide(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                   const Proposal* proposals, const Masses* masses, int shards,
                   SampledToken* tokens);

cudaError_t anchor_sequences(cudaStream_t stream, const Batch& batch, const SamplerState& state);

cudaError_t load_tokens(cudaStream_t stream, const Batch& batch, const SamplerState& state);

cudaError_t keep_tokens(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                        const SampledToken* tokens);

cudaError_t draft_ngrams(cudaStream_t stream, const Batch& batch, const SamplerState& state);

}  // namespace tandem::cuda
