#pragma once

// softmax(scores) · values, built up from parts of the context. Scores are in units of log 2, and
// -infinity where masked.

#include "kernels/cuda/tiles.cuh"

namespace tandem::cuda {

/// What to subtract from a row's scores. One with only masked scores would get NaN from its
/// maximum.
__device__ inline float offset_for(float max_score) {
  return max_score == -INFINITY ? 0.0F : max_score;
}

/// Scales a square of products into scores.
__device__ inline void scale_scores(AccSquare& scores, float scale) {
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    // Never fused with the later subtraction, so that the best score's weight is exactly 1.
    scores.at(pair, 0) = __fmul_rn(scores.at(pair, 0), scale);
    scores.at(pair, 1) = __fmul_rn(scores.at(pair, 1), scale);
  }
}

/// Keeps the first `upper` columns of this lane's upper row, and `lower` of its lower one.
__device__ inline void mask_scores(AccSquare& scores, int upper, int lower) {
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (col_of_pair(pair) + i >= (pair % 2 == 0 ? upper : lower)) scores.at(pair, i) = -INFINITY;
    }
  }
}

/// A warp's state for 16 rows. Arrays of two are for this lane's upper and lower row.
template <int kValueDim>
struct OnlineSoftmax {
  static constexpr int kSquares = kValueDim / kSquare;

  /// Turns scores into weights, whose products with the values the caller then adds to `acc`.
  template <int kCount>
  __device__ void weigh(AccSquare (&scores)[kCount]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float best = max_score[row];
      for_row(scores, row, [&](float score) { best = fmaxf(best, score); });
      best = row_reduce(best, Max{});
      const float offset = offset_for(best);
      const float shrink = ptx::exp2(max_score[row] - offset);
      max_score[row] = best;
      lane_weight[row] *= shrink;
      for_row(acc, row, [&](float& sum) { sum *= shrink; });
      for_row(scores, row, [&](float& score) {
        score = ptx::exp2(score - offset);
        lane_weight[row] += score;
      });
    }
  }

  __device__ float total_weight(int row) const { return row_reduce(lane_weight[row], Sum{}); }

  /// Turns `acc` into the result. Every row must have had a score.
  __device__ void normalise() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float inverse = __fdividef(1.0F, total_weight(row));
      for_row(acc, row, [&](float& sum) { sum *= inverse; });
    }
  }

  AccSquare acc[kSquares] = {};
  float max_score[2] = {-INFINITY, -INFINITY};
  float lane_weight[2] = {};

 private:
  template <int kCount, typename Visit>
  __device__ static void for_row(AccSquare (&squares)[kCount], int row, Visit visit) {
#pragma unroll
    for (int square = 0; square < kCount; ++square) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(squares[square].at(row + i / 2 * 2, i % 2));
    }
  }
};

/// The columns of a PartialRow that one thread merges.
inline constexpr int kMergeCols = 4;
using MergeCols = Packed<float, kMergeCols>;

/// One row's state over a part of its context, in memory.
template <int kValueDim>
struct PartialRow {
  MergeCols acc[kValueDim / kMergeCols];
  float max_score;
  float weight;
};

/// Writes the first `count` rows of a warp's state.
template <int kValueDim>
__device__ void store_partial_rows(OnlineSoftmax<kValueDim>& softmax, int count,
                                   PartialRow<kValueDim>* rows) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float weight = softmax.total_weight(row);
    if (row_of_pair(row) >= count) continue;
    PartialRow<kValueDim>& to = rows[row_of_pair(row)];
    if (col_of_pair(0) == 0) {
      to.max_score = softmax.max_score[row];
      to.weight = weight;
    }
#pragma unroll
    for (int square = 0; square < kValueDim / kSquare; ++square) {
#pragma unroll
      for (int pair = row; pair < kPairs; pair += 2) {
        reinterpret_cast<Packed<float, 2>*>(to.acc)[(square * kSquare + col_of_pair(pair)) / 2] = {
            {softmax.acc[square].at(pair, 0), softmax.acc[square].at(pair, 1)}};
      }
    }
  }
}

/// The reverse, into an empty state.
template <int kValueDim>
__device__ void load_partial_rows(const PartialRow<kValueDim>* rows, int count,
                                  OnlineSoftmax<kValueDim>& softmax) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    if (row_of_pair(row) >= count) continue;
    const PartialRow<kValueDim>& from = rows[row_of_pair(row)];
    softmax.max_score[row] = from.max_score;
    if (col_of_pair(0) == 0) softmax.lane_weight[row] = from.weight;
#pragma unroll
    for (int square = 0; square < kValueDim / kSquare; ++square) {
#pragma unroll
      for (int pair = row; pair < kPairs; pair += 2) {
        const auto two = reinterpret_cast<const Packed<float, 2>*>(
            from.acc)[(square * kSquare + col_of_pair(pair)) / 2];
        softmax.acc[square].at(pair, 0) = two.values[0];
        softmax.acc[square].at(pair, 1) = two.values[1];
      }
    }
  }
}

/// One thread's columns of the merger of several PartialRows, of which any may be empty.
class MergedCols {
 public:
  /// The columns are those of `PartialRow::acc[index]`.
  __device__ explicit MergedCols(int index) : index_(index) {}

  template <int kValueDim>
  __device__ void add(const PartialRow<kValueDim>& row) {
    const MergeCols acc = row.acc[index_];
    const float best = fmaxf(max_score_, row.max_score);
    const float ours = ptx::exp2(max_score_ - offset_for(best));
    const float theirs = ptx::exp2(row.max_score - offset_for(best));
    max_score_ = best;
    weight_ = weight_ * ours + row.weight * theirs;
#pragma unroll
    for (int i = 0; i < kMergeCols; ++i) {
      acc_.values[i] = acc_.values[i] * ours + acc.values[i] * theirs;
    }
  }

  template <int kValueDim>
  __device__ void store_partial(PartialRow<kValueDim>& row) const {
    row.acc[index_] = acc_;
    if (index_ == 0) {
      row.max_score = max_score_;
      row.weight = weight_;
    }
  }

  /// Writes into the result's `row`: zeros, if the context was empty.
  template <typename T>
  __device__ void store_result(T* row) const {
    const float inverse = weight_ == 0 ? 0.0F : __fdividef(1.0F, weight_);
    const float* acc = acc_.values;
    reinterpret_cast<Packed<uint32_t, 2>*>(row)[index_] = {
        {round_pair<T>(acc[0] * inverse, acc[1] * inverse),
         round_pair<T>(acc[2] * inverse, acc[3] * inverse)}};
  }

 private:
  int index_;
  MergeCols acc_ = {};
  float max_score_ = -INFINITY;
  float weight_ = 0;
};

}  // namespace tandem::cuda
