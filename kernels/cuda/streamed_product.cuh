#pragma once

// A warp's part of a product of up to 8 rows, which is bound by reading each weight once.
//
// A dot product is the same in any order of its terms, so a lane loads 16 bytes straight from each
// of its rows and treats them as fragments: nothing is staged in shared memory. Warps deal the
// columns out in chunks.

#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/stack_product.cuh"

namespace tandem::cuda {

/// The runs that a lane requests from each of its rows before it uses any: 4 KiB of weights a warp.
inline constexpr int kInFlight = 4;
inline constexpr int kChunkRuns = kInFlight * kLanesPerRow;

inline int64_t chunks_of(const WeightStack& weights) {
  return ceil_div(weights.cols * size_of(weights.type), kChunkRuns * kRunAlignment);
}

/// The fewest takers that give none a longer share of `count` than `most` takers would.
inline int64_t even_takers(int64_t count, int64_t most) {
  return ceil_div(count, ceil_div(count, most));
}

/// A lane's two weight rows, and the activation row of its group of four lanes.
template <typename T, typename W>
class LaneStream {
 public:
  __device__ LaneStream(const Product<T, W>& product, int weight, RowPair rows, const T* input)
      : upper_(reinterpret_cast<const uint4*>(product.weight_row(weight, rows.upper))),
        lower_(reinterpret_cast<const uint4*>(product.weight_row(weight, rows.lower))),
        input_(reinterpret_cast<const uint4*>(input)),
        weights_(product.weights),
        first_scales_{weights_.first_scale(weight, rows.upper),
                      weights_.first_scale(weight, rows.lower)} {}

  /// Adds every `step`-th chunk. Lane 4g + t gets the upper row's sums for the activation rows of
  /// groups 2t and 2t + 1, and then the lower row's.
  __device__ void add_chunks(int chunk, int step, float (&sums)[4]) const {
    int first = chunk * kChunkRuns;
#pragma unroll 1
    for (; first + kChunkRuns <= runs(); first += step * kChunkRuns) add_chunk<true>(first, sums);
    if (first < runs()) add_chunk<false>(first, sums);
  }

 private:
  static constexpr int kRunColumns = kRunAlignment / sizeof(W);
  static constexpr int kInputRuns = kRunColumns / kRunValues;
  static_assert(kLanesPerRow * kRunColumns <= kScaledColumns);

  struct Operands {
    uint4 upper;
    uint4 lower;
    uint4 input[kInputRuns];
    float upper_scale;
    float lower_scale;
  };

  __device__ int runs() const { return weights_.cols / kRunColumns; }

  template <bool kWhole>
  __device__ void add_chunk(int first, float (&sums)[4]) const {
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
      if (kWhole || first + i * kLanesPerRow < runs()) add(loaded[i], sums);
    }
  }

  __device__ static void add(const Operands& x, float (&sums)[4]) {
    if constexpr (kIsFloat8<W>) {
      float part[4] = {};
      const auto add_four = [&](uint32_t upper, uint32_t lower, uint32_t b0, uint32_t b1) {
        uint32_t operand[4];
        widen_operand<T>(upper, lower, operand);
        ptx::mma<T>(part, operand, b0, b1);
      };
      add_four(x.upper.x, x.lower.x, x.input[0].x, x.input[0].y);
      add_four(x.upper.y, x.lower.y, x.input[0].z, x.input[0].w);
      add_four(x.upper.z, x.lower.z, x.input[1].x, x.input[1].y);
      add_four(x.upper.w, x.lower.w, x.input[1].z, x.input[1].w);
      add_scaled(part, x.upper_scale, x.lower_scale, sums);
    } else {
      const uint32_t first[4] = {x.upper.x, x.lower.x, x.upper.y, x.lower.y};
      const uint32_t second[4] = {x.upper.z, x.lower.z, x.upper.w, x.lower.w};
      ptx::mma<T>(sums, first, x.input[0].x, x.input[0].y);
      ptx::mma<T>(sums, second, x.input[0].z, x.input[0].w);
    }
  }

  const uint4* upper_;
  const uint4* lower_;
  const uint4* input_;
  const WeightStack& weights_;
  RowPair first_scales_;
};

/// Adds the sums of a block's warps in a fixed order, into those of warp 0. Two calls need a
/// barrier between them.
template <int kMaxWarps>
__device__ void gather_sums(float (&sums)[4]) {
  __shared__ float4 of_warp[kMaxWarps][kWarpSize];
  of_warp[this_warp()][this_lane()] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (this_warp() > 0) return;
  for (unsigned other = 1; other < blockDim.x / kWarpSize; ++other) {
    const float4 theirs = of_warp[other][this_lane()];
    sums[0] += theirs.x;
    sums[1] += theirs.y;
    sums[2] += theirs.z;
    sums[3] += theirs.w;
  }
}

}  // namespace tandem::cuda
