#include "kernels/common/drafting.hpp"
#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/values.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMatchThreads = 256;

struct AnchorSequence {
  Batch batch;
  SamplerState state;

  __device__ void operator()(int /*row*/, int64_t index) const {
    drafting::anchor_sequence(batch, state, static_cast<int>(index));
  }
};

/// A warp for each row of the batch, which has no more logit rows than rows.
struct LoadToken {
  Batch batch;
  SamplerState state;

  __device__ void operator()(int row, int64_t lane) const {
    drafting::load_token(batch, state, row, static_cast<int>(lane), kWarpSize);
    if (lane == 0 && row < batch.logit_count) drafting::move_logit_row(batch, state, row);
  }
};

struct KeepToken {
  Batch batch;
  SamplerState state;
  const SampledToken* tokens;

  __device__ void operator()(int /*row*/, int64_t logit_row) const {
    drafting::keep_token(batch, state, tokens, static_cast<int>(logit_row));
  }
};

/// A block per logit row.
__global__ void __launch_bounds__(kMatchThreads)
    ngram_kernel(Turn turn, Batch batch, SamplerState state) {
  turn.take();
  const int row = batch.logit_rows[blockIdx.x];
  const BatchSequence& sequence = sequence_of(batch, row);
  if (sequence.is_padding() || row + 1 < sequence.first_row + sequence.rows) return;
  DraftSlot& slot = state.drafting[sequence.slot];
  const int32_t* text = state.text_of(sequence.slot);
  const int32_t newest = slot.newest;
  unsigned long long best = 0;
  for (auto end = static_cast<int32_t>(threadIdx.x); end < newest; end += kMatchThreads) {
    best = Max{}(best, static_cast<unsigned long long>(drafting::match_at(text, newest, end)));
  }
  best = block_reduce(best, Max{});
  if (threadIdx.x == 0) drafting::draft_from_match(text, best, slot);
}

}  // namespace

cudaError_t anchor_sequences(cudaStream_t stream, const Batch& batch, const SamplerState& state) {
  return for_each(stream, 1, batch.sequence_count, AnchorSequence{batch, state});
}

cudaError_t load_tokens(cudaStream_t stream, const Batch& batch, const SamplerState& state) {
  return for_each(stream, batch.row_count, kWarpSize, LoadToken{batch, state});
}

cudaError_t keep_tokens(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                        const SampledToken* tokens) {
  return for_each(stream, 1, batch.logit_count, KeepToken{batch, state, tokens});
}

cudaError_t draft_ngrams(cudaStream_t stream, const Batch& batch, const SamplerState& state) {
  if (batch.logit_count == 0) return cudaSuccess;
  return launch(ngram_kernel, {dim3(batch.logit_count), dim3(kMatchThreads)}, stream, batch, state);
}

}  // namespace tandem::cuda
