#pragma once

// A warp's part of a GEMV of up to 8 rows, which is bound by reading each weight once.
//
// A dot product is the same in any order of its terms, so a lane loads 16 bytes straight from each
// of its rows and treats them as fragments: nothing is staged in shared memory. Warps deal the
// columns out in chunks.

#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/stack_gemm.cuh"

namespace tandem::cuda {

/// The runs that a lane requests from each of its rows before it uses any: 4 KiB of weights a warp.
inline constexpr int kInFlight = 4;
inline constexpr int kChunkRuns = kInFlight * kLanesPerRow;

inline int64_t chunks_of(const WeightStack& weights) {
  return ceil_div(weights.row_bytes(), kChunkRuns * kRunAlignment);
}

/// The fewest takers that give none a longer share of `count` than `most` takers would.
inline int64_t even_takers(int64_t count, int64_t most) {
  return ceil_div(count, ceil_div(count, most));
}

/// A lane's two weight rows, and the activation row of its group of four lanes.
template <typename T, typename W>
class LaneStream {
 public:
  __device__ LaneStream(const Gemm<T, W>& gemm, int weight, RowPair rows, const T* input)
      : upper_(reinterpret_cast<const uint4*>(gemm.weight_row(weight, rows.upper))),
        lower_(reinterpret_cast<const uint4*>(gemm.weight_row(weight, rows.lower))),
        input_(reinterpret_cast<const uint4*>(input)),
        weights_(gemm.weights),
        first_scales_{weights_.first_scale(weight, rows.upper),
                      weights_.first_scale(weight, rows.lower)},
        stack_rows_{weight * weights_.rows + rows.upper, weight * weights_.rows + rows.lower} {}

  /// Adds every `step`-th chunk. Lane 4g + t gets the upper row's accumulators for the activation
  /// rows of groups 2t and 2t + 1, and then the lower row's.
  __device__ void add_chunks(int chunk, int step, float (&acc)[4]) const {
    int first = chunk * kChunkRuns;
#pragma unroll 1
    for (; first + kChunkRuns <= runs(); first += step * kChunkRuns) add_chunk<true>(first, acc);
    if (first < runs()) add_chunk<false>(first, acc);
  }

 private:
  static constexpr int kRunColumns = kRunAlignment / sizeof(W) * kColumnsIn<W>;
  static constexpr int kInputRuns = kRunColumns / kRunValues;
  static_assert(!kIsFloat8<W> || kLanesPerRow * kRunColumns <= kScaledColumns);

  struct Operands {
    uint4 upper;
    uint4 lower;
    uint4 input[kInputRuns];
    float upper_scale;
    float lower_scale;
  };

  __device__ int runs() const { return weights_.cols / kRunColumns; }

  /// A run has one group, or two of FP4. The inputs are too many to request ahead, and come from
  /// L1.
  template <bool kWhole>
  __device__ void add_chunk(int first, float (&acc)[4]) const requires kIsGrouped<W> {
    constexpr int kGroups = W::kType == DType::kFloat4 ? 2 : 1;
    constexpr int kWords = Dequantizer<W>::kRunWords;
    const int own = first + this_lane() % kLanesPerRow;
    uint4 codes[kInFlight][2] = {};
    StoredGroup groups[kInFlight][2][kGroups] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int run = own + i * kLanesPerRow;
      if (!kWhole && run >= runs()) continue;
      codes[i][0] = ptx::load_once(upper_ + run);
      codes[i][1] = ptx::load_once(lower_ + run);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const int col = run * kRunColumns + g * kRunColumns / kGroups;
        groups[i][0][g] = load_group<W>(weights_, stack_rows_.upper, col);
        groups[i][1][g] = load_group<W>(weights_, stack_rows_.lower, col);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!kWhole && first + i * kLanesPerRow >= runs()) break;
      const int run = own + i * kLanesPerRow;
#pragma unroll
      for (int j = 0; j < kInputRuns; ++j) {
        const auto values_of = [&](int row) {
          const uint4& four = codes[i][row];
          const uint32_t words[] = {four.x, four.y, four.z, four.w};
          return Dequantizer<W>(weights_, groups[i][row][j * kGroups / kInputRuns])
              .template run<T>(words + j * kWords);
        };
        const uint4 input = kWhole || run < runs() ? input_[run * kInputRuns + j] : uint4{};
        add_values(values_of(0), values_of(1), input, acc);
      }
    }
  }

  template <bool kWhole>
  __device__ void add_chunk(int first, float (&acc)[4]) const requires(!kIsGrouped<W>) {
    const int own = first + this_lane() % kLanesPerRow;
    Operands loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int skip = i * kLanesPerRow;
      if (kWhole || own + skip < runs()) {
        loaded[i].upper = ptx::load_once(upper_ + own + skip);
        loaded[i].lower = ptx::load_once(lower_ + own + skip);
#pragma unroll
        for (int j = 0; j < kInputRuns; ++j) {
          loaded[i].input[j] = input_[own * kInputRuns + (skip * kInputRuns + j)];
        }
      }
      if (kIsFloat8<W> && (kWhole || first + skip < runs())) {
        const int block = (first + skip) * kRunColumns >> weights_.col_shift;
        loaded[i].upper_scale = __ldg(weights_.scales + (first_scales_.upper + block));
        loaded[i].lower_scale = __ldg(weights_.scales + (first_scales_.lower + block));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (kWhole || first + i * kLanesPerRow < runs()) add(loaded[i], acc);
    }
  }

  __device__ static void add(const Operands& x, float (&acc)[4]) {
    if constexpr (kIsFloat8<W>) {
      float part[4] = {};
      const auto add_four = [&](uint32_t upper, uint32_t lower, uint32_t b0, uint32_t b1) {
        uint32_t operand[4];
        dequantize_operand<T>(upper, lower, operand);
        ptx::mma<T>(part, operand, b0, b1);
      };
      add_four(x.upper.x, x.lower.x, x.input[0].x, x.input[0].y);
      add_four(x.upper.y, x.lower.y, x.input[0].z, x.input[0].w);
      add_four(x.upper.z, x.lower.z, x.input[1].x, x.input[1].y);
      add_four(x.upper.w, x.lower.w, x.input[1].z, x.input[1].w);
      add_scaled(part, x.upper_scale, x.lower_scale, acc);
    } else {
      add_values(x.upper, x.lower, x.input[0], acc);
    }
  }

  __device__ static void add_values(uint4 upper, uint4 lower, uint4 input, float (&acc)[4]) {
    const uint32_t first[4] = {upper.x, lower.x, upper.y, lower.y};
    const uint32_t second[4] = {upper.z, lower.z, upper.w, lower.w};
    ptx::mma<T>(acc, first, input.x, input.y);
    ptx::mma<T>(acc, second, input.z, input.w);
  }

  const uint4* upper_;
  const uint4* lower_;
  const uint4* input_;
  const WeightStack& weights_;
  RowPair first_scales_;
  RowPair stack_rows_;
};

/// Adds the accumulators of a block's warps in a fixed order, into those of warp 0. Two calls need
/// a barrier between them.
template <int kMaxWarps>
__device__ void merge_warps(float (&acc)[4]) {
  __shared__ float4 of_warp[kMaxWarps][kWarpSize];
  of_warp[this_warp()][this_lane()] = {acc[0], acc[1], acc[2], acc[3]};
  __syncthreads();
  if (this_warp() > 0) return;
  for (unsigned other = 1; other < blockDim.x / kWarpSize; ++other) {
    const float4 theirs = of_warp[other][this_lane()];
    acc[0] += theirs.x;
    acc[1] += theirs.y;
    acc[2] += theirs.z;
    acc[3] += theirs.w;
  }
}

inline constexpr int kMaxGemvWarps = 12;

/// The fewer the blocks, the more warps share each, so that a short matrix also fills the card.
inline int64_t gemv_warps_for(int64_t blocks, int64_t chunks, int sm_count) {
  constexpr int kMinWarps = 4;
  // An H100 needs about 20 KiB in flight on each SM to keep its memory busy. This is over twice
  // that.
  constexpr int kWarpsPerSm = 12;
  return even_takers(chunks, std::clamp<int64_t>(ceil_div(sm_count * kWarpsPerSm, blocks),
                                                 kMinWarps, kMaxGemvWarps));
}

/// By the whole block: a square of one head's outputs, for up to 8 of the `rows`. `input` is this
/// lane's row.
template <typename T, typename W>
__device__ void multiply_square(const Gemm<T, W>& p, int head, int output, const T* input,
                                int first_row, int rows, float upper_bias = 0,
                                float lower_bias = 0) {
  float acc[4] = {};
  LaneStream<T, W>(p, head, p.rows_of(output), input)
      .add_chunks(this_warp(), static_cast<int>(blockDim.x / kWarpSize), acc);
  merge_warps<kMaxGemvWarps>(acc);
  if (this_warp() > 0) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = first_row + col_of_pair(0) + i;
    if (row >= rows) return;
    p.finish(row, head * p.outputs, output, acc[i] + upper_bias, acc[i + 2] + lower_bias);
  }
}

}  // namespace tandem::cuda
