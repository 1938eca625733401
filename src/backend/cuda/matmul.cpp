#include "backend/cuda/matmul.hpp"

#include <algorithm>

#include "backend/cuda/cuda_error.hpp"
#include "backend/cuda/device_matrix.hpp"
#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/grouped_gemm.hpp"
#include "kernels/cuda/kernels.hpp"

namespace tandem::cuda {
namespace {

/// Whole tiles for cuBLAS, which also keep a slab's columns of the sum aligned.
constexpr int64_t kSlabRowStep = 128;

/// The GEMV passes over the weights once for each 8 rows. Four passes still move fewer
/// bytes than dequantising does, and give a head's small weight more blocks than tiles do.
constexpr int64_t kRowsInFourPasses = 4 * kGemvRows;

/// Dequantising a 4-bit weight for cuBLAS moves nine times its bytes. Tiles read it once for each
/// 64 rows.
constexpr int64_t kMostTiledRows = 4 * kBandRows;

int64_t most_streamed_rows(const WeightStack& weight) {
  return weight.quantized() ? kRowsInFourPasses : kGemvRows;
}

}  // namespace

Matmul::Matmul(Queue& queue, const Gpu& gpu, const FastKernels& fast)
    : queue_(queue), sms_(gpu.sms), fast_(fast), cublas_(queue, gpu) {}

void Matmul::prepare(std::span<std::byte> workspace) {
  workspace_ = workspace;
  if (fast_.grouped) {
    check(prepare_grouped_gemm(), "set up the grouped GEMM", "set TANDEM_CUDA_KERNELS=plain");
  }
}

bool Matmul::streams(TensorView activation, const WeightStack& weights, int64_t most_rows) const {
  return fast_.gemv && activation.rows <= most_rows && gemv_serves(activation, weights);
}

bool Matmul::tiles(TensorView activation, const WeightStack& weights) const {
  return fast_.grouped && weights.grouped() && activation.rows <= kMostTiledRows &&
         !activation.empty() && weights.rows > 0 && tensor_cores_serve(activation, weights);
}

void Matmul::linear(TensorView activation, const Matrix& weight, const float* bias,
                    TensorView partial) {
  if (partial.empty()) return;
  const WeightStack& stack = stack_of(weight);
  if (streams(activation, stack, most_streamed_rows(stack))) {
    return check(gemv(queue_.stream(), activation, stack, bias, false, partial, sms_.count),
                 "run linear");
  }
  if (tiles(activation, stack)) {
    return check(grouped_gemm(queue_.stream(),
                              {.input = activation, .weights = stack, .out = partial, .bias = bias},
                              true, sms_),
                 "run linear");
  }
  // cuBLAS adds its fp32 GEMM to the bias, so the result is rounded once. The bias itself is
  // rounded to the sum's type, as the weights were.
  if (bias != nullptr || weight.cols == 0) {
    check(fill_rows(queue_.stream(), bias, partial), "run linear");
  }
  if (weight.cols == 0) return;
  if (stack.quantized()) {
    multiply_dequantized(activation, stack, bias != nullptr, partial);
  } else {
    cublas_.multiply(activation, stack.view(), bias != nullptr, partial);
  }
}

void Matmul::multiply_dequantized(TensorView activation, const WeightStack& weight, bool accumulate,
                                  TensorView partial) {
  auto slab = static_cast<int64_t>(workspace_.size() / kDequantizedValueBytes / weight.cols);
  if (slab == 0) check(cudaErrorInvalidValue, "dequantise a weight that `reserve` was not told of");
  if (slab < weight.rows && slab > kSlabRowStep) {
    // Slabs of about one height, so that the last also fills the card.
    const int64_t slabs = ceil_div(weight.rows, slab / kSlabRowStep * kSlabRowStep);
    slab = round_up(ceil_div(weight.rows, slabs), kSlabRowStep);
  }
  for (int64_t first = 0; first < weight.rows; first += slab) {
    const Range rows{first, std::min<int64_t>(first + slab, weight.rows)};
    const auto wide =
        TensorView::dense(workspace_.data(), activation.type, rows.size(), weight.cols);
    check(dequantize_rows(queue_.stream(), weight, first, wide), "dequantise a weight");
    cublas_.multiply(activation, wide, accumulate, partial.slice_cols(rows));
  }
}

void Matmul::gated_linear(TensorView activation, const Matrix& weight, const float* bias,
                          TensorView scratch, TensorView out) {
  const WeightStack& stack = stack_of(weight);
  if (streams(activation, stack, most_streamed_rows(stack))) {
    return check(gemv(queue_.stream(), activation, stack, bias, true, out, sms_.count),
                 "run gated_linear");
  }
  if (tiles(activation, stack)) {
    return check(
        grouped_gemm(
            queue_.stream(),
            {.input = activation, .weights = stack, .out = out, .gated = true, .bias = bias}, true,
            sms_),
        "run gated_linear");
  }
  linear(activation, weight, bias, scratch);
  check(swiglu(queue_.stream(), scratch.slice_cols({0, out.cols}),
               scratch.slice_cols({out.cols, 2 * out.cols}), out),
        "run swiglu");
}

void Matmul::per_head_linear(TensorView input, const Matrix& weights, TensorView out) {
  if (out.empty()) return;
  const WeightStack& stack = stack_of(weights);
  check(streams(input, stack, kRowsInFourPasses)
            ? gemv(queue_.stream(), input, stack, nullptr, false, out, sms_.count)
            : grouped_gemm(queue_.stream(), {input, stack, out}, fast_.grouped, sms_),
        "run per_head_linear");
}

void Matmul::add_experts(TensorView activation, const ExpertChoice* choices, int32_t chosen,
                         const Experts& experts, TensorView partial) {
  const WeightStack& down = stack_of(experts.down);
  if (partial.empty() || chosen == 0 || down.count == 0 || down.cols == 0) return;
  const Slots slots{choices, static_cast<int32_t>(partial.rows * chosen), chosen, experts.first,
                    down.count};
  const ExpertStep step{activation, slots, stack_of(experts.gate_up), down, partial};
  check(fast_.experts && streamed_experts_serve(step)
            ? add_streamed_experts(queue_.stream(), step, workspace_, sms_.count)
            : add_sorted_experts(queue_.stream(), step, workspace_, fast_.grouped, sms_),
        "run add_experts");
}

}  // namespace tandem::cuda
