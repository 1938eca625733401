#include "backend/cuda/matmul.hpp"

#include <algorithm>
#include <optional>

#include "backend/cuda/cuda_error.hpp"
#include "backend/cuda/device_matrix.hpp"
#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/grouped_gemm.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/mla.hpp"

namespace tandem::cuda {
namespace {

/// Whole tiles for cuBLAS, which also keep a slab's columns of the sum aligned.
constexpr int64_t kSlabRowStep = 128;

/// The GEMV passes over the weights once for each 8 rows. Four passes still move fewer
/// bytes than dequantising does, and give a head's small weight more blocks than tiles do.
constexpr int64_t kRowsInFourPasses = 4 * kGemvRows;

/// Dequantising a weight for cuBLAS moves five times its bytes in FP8, and nine in 4 bits. Tiles
/// read it once for each 64 rows.
constexpr int64_t kMostTiledRows = 4 * kBandRows;

int64_t most_streamed_rows(const WeightStack& weight) {
  return weight.quantized() ? kRowsInFourPasses : kGemvRows;
}

/// Empty if there is nothing to add.
std::optional<ExpertStep> step_of(TensorView activation, const ExpertChoice* choices,
                                  int32_t chosen, const Experts& experts, TensorView partial) {
  const WeightStack& down = stack_of(experts.down);
  if (partial.empty() || chosen == 0 || down.count == 0 || down.cols == 0) return std::nullopt;
  const Slots slots{choices, static_cast<int32_t>(partial.rows * chosen), chosen, experts.first,
                    down.count};
  return ExpertStep{activation, slots, stack_of(experts.gate_up), down, partial};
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
  return fast_.grouped && weights.quantized() && activation.rows <= kMostTiledRows &&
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
  const std::optional<ExpertStep> step = step_of(activation, choices, chosen, experts, partial);
  if (!step) return;
  check(fast_.experts && streamed_experts_serve(*step)
            ? add_streamed_experts(queue_.stream(), *step, workspace_, sms_.count)
            : add_sorted_experts(queue_.stream(), *step, workspace_, fast_.grouped, sms_),
        "run add_experts");
}

bool Matmul::try_mix_experts(const Batch& batch, TensorView activation, const Routing& routing,
                             const Experts& experts, const SharedExpert* shared,
                             TensorView partial) {
  const std::optional<ExpertStep> step =
      step_of(activation, routing.choices, routing.router.chosen, experts, partial);
  MixStep mix{{batch, routing.logits, routing.router, routing.choices}};
  if (shared != nullptr) {
    mix = {mix.routing, stack_of(shared->gate_up), stack_of(shared->down), shared->gated};
  }
  if (!fast_.fused || !fast_.experts || !step || !streamed_experts_serve(*step, &mix)) return false;
  check(add_streamed_experts(queue_.stream(), *step, workspace_, sms_.count, &mix),
        "run mix_experts");
  return true;
}

bool Matmul::try_normed_linear(TensorView activation, const float* norm_weight, float epsilon,
                               const Matrix& weight, TensorView out) {
  const WeightStack& stack = stack_of(weight);
  if (!fast_.fused || stack.grouped() || stack.cols > kMostNormedCols ||
      reinterpret_cast<uintptr_t>(norm_weight) % sizeof(float4) != 0 ||
      !streams(activation, stack, most_streamed_rows(stack))) {
    return false;
  }
  check(normed_gemv(queue_.stream(), activation, norm_weight, epsilon, stack, out, sms_.count),
        "run normed_linear");
  return true;
}

bool Matmul::try_rotate_and_absorb(const LatentStore& op, const Matrix& weights,
                                   TensorView absorbed) {
  const WeightStack& stack = stack_of(weights);
  if (!fast_.fused || stack.grouped() || !streams(op.queries, stack, kRowsInFourPasses))
    return false;
  check(rotate_and_absorb(queue_.stream(), op, stack, absorbed, sms_.count),
        "run store_and_attend_mla");
  return true;
}

}  // namespace tandem::cuda
