// Ops in which each output value is independent of the others.

#include <algorithm>

#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/grouped_codes.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/runs.cuh"

namespace tandem::cuda {
namespace {

__device__ int32_t token_of(const Batch& batch, const SamplerState& state, int row) {
  const int32_t token = batch.tokens[row];
  return token == kLastOutput ? state.last_output[sequence_of(batch, row).slot] : token;
}

template <typename Bits>
struct Copy {
  Rows<const Bits> from;
  const int32_t* rows;
  Rows<Bits> to;

  __device__ void operator()(int row, int64_t col) const {
    to[row][col] = from[rows != nullptr ? rows[row] : row][col];
  }
};

template <typename T>
struct Fill {
  const float* values;
  Rows<T> to;

  __device__ void operator()(int row, int64_t col) const {
    store(values != nullptr ? values[col] : 0.0F, to[row][col]);
  }
};

template <typename T>
struct Gate {
  Rows<T> values;
  Rows<const T> gates;
  bool one_gate;

  __device__ void operator()(int row, int64_t col) const {
    store(widen(values[row][col]) / (1 + expf(-widen(gates[row][one_gate ? 0 : col]))),
          values[row][col]);
  }
};

template <typename W, typename S>
struct Embed {
  Batch batch;
  SamplerState state;
  WeightStack table;
  Range ids;
  Rows<S> partial;

  __device__ float value(int row, int col) const {
    if constexpr (kIsGrouped<W>) {
      return grouped_value<W>(table, row, col);
    } else {
      return widen(static_cast<const W*>(table.data)[table.offset_of(0, row) + col]);
    }
  }

  __device__ void operator()(int row, int64_t col) const {
    const int32_t token = token_of(batch, state, row);
    store(ids.contains(token) ? value(static_cast<int>(token - ids.begin), static_cast<int>(col))
                              : 0.0F,
          partial[row][col]);
  }
};

/// A column is a run of kCount values.
template <typename T, int kCount>
struct Swiglu {
  Rows<const T> gate;
  Rows<const T> up;
  Rows<T> out;

  __device__ void operator()(int row, int64_t col) const {
    const Run<T, kCount> gates = load_run<kCount>(gate[row], col);
    Run<T, kCount> run = load_run<kCount>(up[row], col);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      store(silu(widen(gates.values[i])) * widen(run.values[i]), run.values[i]);
    }
    store_run(run, out[row], col);
  }
};

/// A row is a sequence. Each column clears a stride of ids, which keeps the grid small in the
/// usual step, where no sequence starts.
struct ClearHistory {
  static constexpr int kColumns = 4096;

  Batch batch;
  SamplerState state;

  __device__ void operator()(int index, int64_t col) const {
    const BatchSequence& sequence = batch.sequences[index];
    if (!sequence.history_is_stale() || !sequence.sampling.penalised()) return;
    uint32_t* history = state.history + int64_t{sequence.slot} * state.vocab_size;
    for (int64_t id = col; id < state.vocab_size; id += kColumns) history[id] = 0;
  }
};

/// A warp for each row of the batch. A sequence's first row also takes the tokens that it skipped.
struct RecordTokens {
  Batch batch;
  SamplerState state;

  __device__ void operator()(int row, int64_t lane) const {
    const BatchSequence& sequence = sequence_of(batch, row);
    if (!sequence.sampling.penalised() || sequence.is_draft(row)) return;
    if (lane == 0) record(sequence, token_of(batch, state, row), sequence.position_of(row));
    if (row != sequence.first_row) return;
    for (auto at = static_cast<int>(lane); at < sequence.skipped_count; at += kWarpSize) {
      record(sequence, batch.skipped[sequence.first_skipped + at], at);
    }
  }

  /// The two atomics commute, so their order does not matter.
  __device__ void record(const BatchSequence& sequence, int32_t token, int32_t position) const {
    uint32_t* entry = state.history + int64_t{sequence.slot} * state.vocab_size + token;
    if (position < sequence.prompt_tokens) {
      atomicOr(entry, kInPrompt);
    } else {
      atomicAdd(entry, 1U);
    }
  }
};

}  // namespace

cudaError_t copy_rows(cudaStream_t stream, TensorView from, const int32_t* rows, TensorView to) {
  const auto run = [&](auto bits) {
    using Bits = decltype(bits);
    return for_each(stream, to.rows, to.cols,
                    Copy<Bits>{Rows<const Bits>(from), rows, Rows<Bits>(to)});
  };
  return to.type == DType::kFloat32 ? run(uint32_t{}) : run(uint16_t{});
}

cudaError_t fill_rows(cudaStream_t stream, const float* values, TensorView to) {
  const auto run = [&](auto value) {
    using T = decltype(value);
    return for_each(stream, to.rows, to.cols, Fill<T>{values, Rows<T>(to)});
  };
  return to.type == DType::kFloat32 ? run(float{}) : with_activation_type(to.type, run);
}

cudaError_t embed(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                  const WeightStack& table, DType activation, int64_t first_id,
                  TensorView partial) {
  const Range ids{first_id, first_id + table.rows};
  return with_output_type(activation, partial.type, [&](auto value, auto sum_value) {
    using S = decltype(sum_value);
    const auto look_up = [&](auto /*value*/, auto weight) {
      return for_each(stream, batch.row_count, partial.cols,
                      Embed<decltype(weight), S>{batch, state, table, ids, Rows<S>(partial)});
    };
    return table.type == activation ? look_up(value, value)
                                    : with_grouped_type(activation, table.type, look_up);
  });
}

cudaError_t swiglu(cudaStream_t stream, TensorView gate, TensorView up, TensorView out) {
  return with_activation_type(out.type, [&](auto value) {
    using T = decltype(value);
    if (is_in_runs(gate) && is_in_runs(up) && is_in_runs(out)) {
      return for_each(stream, out.rows, out.cols / kRunValues,
                      Swiglu<T, kRunValues>{Rows<const T>(gate), Rows<const T>(up), Rows<T>(out)});
    }
    return for_each(stream, out.rows, out.cols,
                    Swiglu<T, 1>{Rows<const T>(gate), Rows<const T>(up), Rows<T>(out)});
  });
}

cudaError_t gate(cudaStream_t stream, TensorView values, TensorView gates) {
  return with_activation_type(values.type, [&](auto value) {
    using T = decltype(value);
    return for_each(stream, values.rows, values.cols,
                    Gate<T>{Rows<T>(values), Rows<const T>(gates), gates.cols == 1});
  });
}

cudaError_t record_history(cudaStream_t stream, const Batch& batch, const SamplerState& state) {
  const cudaError_t status =
      for_each(stream, batch.sequence_count, std::min(state.vocab_size, ClearHistory::kColumns),
               ClearHistory{batch, state});
  if (status != cudaSuccess) return status;
  return for_each(stream, batch.row_count, kWarpSize, RecordTokens{batch, state});
}

}  // namespace tandem::cuda
