// Gated DeltaNet: the convolution, and then the recurrence with a block for each value head of
// each sequence.

#include "kernels/cuda/delta_head.cuh"
#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/kernels.hpp"

namespace tandem::cuda {
namespace {

/// The thread of a sequence's first row takes all the rows that read earlier steps' inputs, and
/// then replaces those.
template <typename T>
struct Convolve {
  Batch batch;
  Rows<const T> inputs;
  const float* taps;
  RecurrentCache cache;
  Rows<T> out;

  __device__ void operator()(int row, int64_t channel) const {
    const BatchSequence& sequence = sequence_of(batch, row);
    if (sequence.is_padding()) return;
    const auto input_at = [&](int position) {
      if (position < 0) return 0.0F;
      if (position < sequence.start) return cache.inputs(sequence.state.from, position)[channel];
      return widen(inputs[sequence.first_row + position - sequence.start][channel]);
    };
    const auto convolve = [&](int own) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kConvTaps; ++tap) {
        sum += input_at(sequence.position_of(own) + tap + 1 - kConvTaps) *
               taps[tap * cache.channels() + channel];
      }
      store(silu(sum), out[own][channel]);
    };
    if (row - sequence.first_row >= kConvTaps - 1) convolve(row);
    if (row != sequence.first_row) return;
    for (int i = 0; i < min(sequence.rows, kConvTaps - 1); ++i) convolve(row + i);
    keep_inputs(sequence, cache, [&](int32_t state, int32_t position) {
      cache.inputs(state, position)[channel] = input_at(position);
    });
  }
};

/// The grid is [value heads, sequences].
template <typename T>
__global__ void __launch_bounds__(delta::kThreads)
    delta_kernel(Turn turn, delta::Arguments<T> arguments, bool chunked) {
  turn.take();
  __shared__ delta::Shared<T> shared;
  const RecurrentCache& cache = arguments.cache;
  const BatchSequence& sequence = arguments.batch.sequences[blockIdx.y];
  const auto index = static_cast<int>(blockIdx.x);
  if (sequence.is_padding()) {
    if (sequence.rows > 0 && static_cast<int>(threadIdx.x) < cache.value_dim) {
      store(0.0F, arguments.out[sequence.first_row][index * cache.value_dim + threadIdx.x]);
    }
    return;
  }

  const DeltaSpan span(sequence, cache, index);
  const StateUse& state = sequence.state;
  delta::Head<T> head(arguments, index, shared);
  if (span.start > 0) head.load(state.from);
  for (int position = span.committed; position < span.end;) {
    if (position < span.start) {
      head.replay(cache.update(state.own, index, position - span.committed));
      ++position;
    } else {
      // A run ends wherever the matrix may have to be stored.
      const bool drafts = position >= span.first_draft;
      const int count =
          min(drafts ? span.end : span.first_draft, (position / kSquare + 1) * kSquare) - position;
      const int row = sequence.first_row + position - span.start;
      head.stage(row, count);
      if (chunked && !drafts && count >= delta::kLeastChunk) {
        head.run_chunk();
      } else {
        head.run_tokens(count, drafts
                                   ? cache.update(state.own, index, position - span.first_logged())
                                   : nullptr);
      }
      head.finish(row, count);
      position += count;
    }
#pragma unroll 1
    for (int i = 0; i <= kSnapshotsInStep; ++i) {
      const Snapshot copy =
          i < kSnapshotsInStep ? state.snapshots[i] : Snapshot{state.own, span.first_draft};
      if (copy.position == position && span.takes(copy)) head.save(copy.state, position);
    }
  }
}

}  // namespace

cudaError_t delta_rule(cudaStream_t stream, const Batch& batch, TensorView qkvz, TensorView ba,
                       const DeltaWeights& weights, const RecurrentCache& cache, TensorView scratch,
                       TensorView out, bool chunked) {
  if (out.empty()) return cudaSuccess;
  return with_activation_type(out.type, [&](auto value) {
    using T = decltype(value);
    const cudaError_t status =
        for_each(stream, out.rows, cache.channels(),
                 Convolve<T>{batch, Rows<const T>(qkvz), weights.taps, cache, Rows<T>(scratch)});
    if (status != cudaSuccess) return status;
    const delta::Arguments<T> arguments{
        batch,
        Rows<const T>(scratch),
        Rows<const T>(qkvz.slice_cols({cache.channels(), qkvz.cols})),
        Rows<const T>(ba),
        weights,
        cache,
        Rows<T>(out)};
    return launch(delta_kernel<T>,
                  {dim3(cache.value_heads, batch.sequence_count), dim3(delta::kThreads)}, stream,
                  arguments, chunked);
  });
}

}  // namespace tandem::cuda
