#pragma once

// What all GEMMs over a stack of weights share.
//
// Weights are the left operand of the tensor cores, and activation rows the narrow right one, so
// few rows waste little. A lane thus holds accumulators for two of a square's 16 weight rows: an
// upper and a lower one, 8 apart. In a gated GEMM those are a gate row and its up row.

#include "kernels/cuda/grouped_codes.cuh"
#include "kernels/cuda/runs.cuh"
#include "kernels/cuda/tiles.cuh"
#include "kernels/cuda/weight_stack.hpp"

namespace tandem::cuda {

inline constexpr int kHalfSquare = kSquare / 2;
inline constexpr int kLanesPerRow = kWarpSize / kHalfSquare;
/// The fast kernels sum this many FP8 columns before they apply a scale.
inline constexpr int kScaledColumns = 64;

/// Whether the rows are whole runs, with one scale for each kScaledColumns of FP8, or for each run
/// of integers.
inline bool suits_tensor_cores(const WeightStack& weights) {
  if (weights.cols == 0 || weights.row_bytes() % kRunAlignment != 0) return false;
  if (weights.type == DType::kUInt4) return 1 << weights.col_shift >= 2 * kRunAlignment;
  return weights.type != DType::kFloat8 || weights.col_blocks == 1 ||
         1 << weights.col_shift >= kScaledColumns;
}

/// One value of any weight, for kernels that need not be fast.
template <typename T, typename W>
__device__ float weight_value(const WeightStack& weights, int weight, int row, int col) {
  if constexpr (kIsGrouped<W>) {
    T value;
    store(grouped_value<W>(weights, weight * weights.rows + row, col), value);
    return widen(value);
  } else {
    const float value =
        widen(static_cast<const W*>(weights.data)[weights.offset_of(weight, row) + col]);
    if (!kIsFloat8<W>) return value;
    return value * weights.scales[weights.first_scale(weight, row) + (col >> weights.col_shift)];
  }
}

/// A view of T or fp32. A kernel touches it too seldom to be compiled for each.
template <typename T>
class AccRows {
 public:
  explicit AccRows(const TensorView& view)
      : data_(view.data), stride_(view.stride), wide_(view.type == DType::kFloat32) {}

  __device__ float get(int64_t row, int col) const {
    return wide_ ? at<float>(row, col) : widen(at<T>(row, col));
  }
  __device__ void set(int64_t row, int col, float value) const {
    wide_ ? store(value, at<float>(row, col)) : store(value, at<T>(row, col));
  }

 private:
  template <typename S>
  __device__ S& at(int64_t row, int col) const {
    return static_cast<S*>(data_)[row * stride_ + col];
  }

  void* data_;
  int64_t stride_;
  bool wide_;
};

/// The weight rows behind a lane's accumulators.
struct RowPair {
  int upper;
  int lower;
};

template <typename T, typename W>
struct Gemm {
  Rows<const T> input;
  WeightStack weights;
  AccRows<T> out;
  int outputs;  // of one weight
  bool gated;
  int first_row = 0;  // of a weight, for output 0

  constexpr int outputs_per_square() const { return gated ? kHalfSquare : kSquare; }
  constexpr int squares() const {
    return ((gated ? 2 * outputs : outputs) + kSquare - 1) / kSquare;
  }

  /// This lane's upper output.
  __device__ int output_in(int square) const {
    return square * outputs_per_square() + this_lane() / kLanesPerRow;
  }

  /// Lanes past the edge repeat the last row, and `finish` drops their accumulators.
  __device__ RowPair rows_of(int output) const {
    const int upper = min(output, outputs - 1);
    const int lower = gated ? upper + outputs : min(output + kHalfSquare, outputs - 1);
    return {first_row + upper, first_row + lower};
  }

  __device__ const W* weight_row(int weight, int row) const {
    return static_cast<const W*>(weights.data) + weights.offset_of(weight, row) / kColumnsIn<W>;
  }

  /// Stores a lane's two accumulators in a row of `out`, whose outputs begin at `first_col`.
  __device__ void finish(int row, int first_col, int output, float upper, float lower) const {
    if (output >= outputs) return;
    out.set(row, first_col + output, gated ? silu(upper) * lower : upper);
    if (gated || output + kHalfSquare >= outputs) return;
    out.set(row, first_col + output + kHalfSquare, lower);
  }
};

template <typename T, typename W>
Gemm<T, W> make_product(TensorView input, const WeightStack& weights, bool gated, TensorView out) {
  return {Rows<const T>(input), weights, AccRows<T>(out), gated ? weights.rows / 2 : weights.rows,
          gated};
}

}  // namespace tandem::cuda
