#include "backend/cuda/products.hpp"

#include <algorithm>

#include "backend/cuda/cuda_error.hpp"
#include "backend/cuda/device_matrix.hpp"
#include "base/units.hpp"
#include "kernels/cuda/experts.hpp"
#include "kernels/cuda/fast_dense.hpp"
#include "kernels/cuda/grouped_product.hpp"
#include "kernels/cuda/kernels.hpp"

namespace tandem::cuda {
namespace {

/// Widened weights and experts' results come in slabs of this size, each enough to fill a card.
constexpr size_t kSlabBytes = 64 * kMiB;
/// Whole tiles for cuBLAS, which also keep a slab's columns of the sum aligned.
constexpr int64_t kSlabRowStep = 128;
constexpr size_t kWidenedValueBytes = 2;

/// The fast product passes over the weights once for each 8 rows. Four passes still move fewer
/// bytes than widening does, and give a head's small weight more blocks than tiles do.
constexpr int64_t kRowsInFourPasses = 4 * kFastProductRows;

int64_t most_streamed_rows(const WeightStack& weight) {
  return weight.type == DType::kFloat8 ? kRowsInFourPasses : kFastProductRows;
}

}  // namespace

Products::Products(Queue& queue, const Gpu& gpu, const FastKernels& fast)
    : queue_(queue), sm_count_(gpu.sm_count), fast_(fast), cublas_(queue, gpu) {}

size_t Products::workspace_bytes(const OpLimits& limits) {
  return std::max(std::min(limits.float8_values * kWidenedValueBytes, kSlabBytes),
                  experts_workspace_bytes(limits.rows * limits.chosen_experts, limits.experts,
                                          limits.expert_width, limits.hidden, kSlabBytes));
}

void Products::prepare(std::span<std::byte> workspace) {
  workspace_ = workspace;
  if (fast_.grouped) {
    check(prepare_grouped_product(), "set up the grouped product", "set TANDEM_CUDA_KERNELS=plain");
  }
}

bool Products::streams(TensorView activation, const WeightStack& weights, int64_t most_rows) const {
  return fast_.products && activation.rows <= most_rows && fast_product_serves(activation, weights);
}

void Products::linear(TensorView activation, const Matrix& weight, const float* bias,
                      TensorView sum) {
  if (sum.empty()) return;
  const WeightStack& stack = stack_of(weight);
  if (streams(activation, stack, most_streamed_rows(stack))) {
    return check(fast_product(queue_.stream(), activation, stack, bias, false, sum, sm_count_),
                 "run linear");
  }
  // cuBLAS adds its fp32 product to the bias, so the result is rounded once. The bias itself is
  // rounded to the sum's type, as the weights were.
  if (bias != nullptr || weight.cols == 0) {
    check(fill_rows(queue_.stream(), bias, sum), "run linear");
  }
  if (weight.cols == 0) return;
  if (stack.type == DType::kFloat8) {
    multiply_widened(activation, stack, bias != nullptr, sum);
  } else {
    cublas_.multiply(activation, stack.view(), bias != nullptr, sum);
  }
}

void Products::multiply_widened(TensorView activation, const WeightStack& weight, bool accumulate,
                                TensorView sum) {
  auto slab = static_cast<int64_t>(workspace_.size() / kWidenedValueBytes / weight.cols);
  if (slab == 0) check(cudaErrorInvalidValue, "widen a weight that `reserve` was not told of");
  if (slab < weight.rows && slab > kSlabRowStep) {
    // Slabs of about one height, so that the last also fills the card.
    const int64_t slabs = ceil_div(weight.rows, slab / kSlabRowStep * kSlabRowStep);
    slab = round_up(ceil_div(weight.rows, slabs), kSlabRowStep);
  }
  for (int64_t first = 0; first < weight.rows; first += slab) {
    const Range rows{first, std::min<int64_t>(first + slab, weight.rows)};
    const auto wide =
        TensorView::dense(workspace_.data(), activation.type, rows.size(), weight.cols);
    check(widen_rows(queue_.stream(), weight, first, wide), "widen a weight");
    cublas_.multiply(activation, wide, accumulate, sum.slice_cols(rows));
  }
}

void Products::gated_linear(TensorView activation, const Matrix& weight, const float* bias,
                            TensorView scratch, TensorView out) {
  const WeightStack& stack = stack_of(weight);
  if (streams(activation, stack, most_streamed_rows(stack))) {
    return check(fast_product(queue_.stream(), activation, stack, bias, true, out, sm_count_),
                 "run gated_linear");
  }
  linear(activation, weight, bias, scratch);
  check(swiglu(queue_.stream(), scratch.slice_cols({0, out.cols}),
               scratch.slice_cols({out.cols, 2 * out.cols}), out),
        "run swiglu");
}

void Products::per_head_linear(TensorView input, const Matrix& weights, TensorView out) {
  if (out.empty()) return;
  const WeightStack& stack = stack_of(weights);
  check(streams(input, stack, kRowsInFourPasses)
            ? fast_product(queue_.stream(), input, stack, nullptr, false, out, sm_count_)
            : grouped_product(queue_.stream(), {input, stack, out}, fast_.grouped),
        "run per_head_linear");
}

void Products::add_experts(TensorView activation, const ExpertChoice* choices, int32_t chosen,
                           const Experts& experts, TensorView sum) {
  const WeightStack& down = stack_of(experts.down);
  if (sum.empty() || chosen == 0 || down.count == 0 || down.cols == 0) return;
  const Slots slots{choices, static_cast<int32_t>(sum.rows * chosen), chosen, experts.first,
                    down.count};
  const ExpertStep step{activation, slots, stack_of(experts.gate_up), down, sum};
  check(fast_.experts && streamed_experts_serve(step)
            ? add_streamed_experts(queue_.stream(), step, workspace_, sm_count_)
            : add_sorted_experts(queue_.stream(), step, workspace_, fast_.grouped),
        "run add_experts");
}

}  // namespace tandem::cuda
