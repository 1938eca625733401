#pragma once

// Routing and the experts' GEMMs. No launch shape depends on the routing, so a graph can replay
// them on any other.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

#include "kernels/common/op_arguments.hpp"
#include "kernels/cuda/multiprocessors.hpp"
#include "kernels/cuda/weight_stack.hpp"
#include "kernels/cuda/workspaces.hpp"

namespace tandem::cuda {

/// The arguments of Backend::route.
struct RouteStep {
  Batch batch;
  TensorView logits;
  Router router;
  ExpertChoice* choices;
};

cudaError_t route(cudaStream_t stream, const RouteStep& step);

/// A step's choices. A *slot* is one of them: row * chosen + its rank in the row.
struct Slots {
  const ExpertChoice* choices;
  int32_t count;
  int32_t chosen;
  int32_t first_expert;  // of this rank
  int32_t experts;

  /// The slot's expert among this rank's, or -1.
  constexpr int expert_of(int slot) const {
    const int expert = choices[slot].expert - first_expert;
    return expert >= 0 && expert < experts ? expert : -1;
  }
};

/// The arguments of Backend::add_experts. No view or stack is empty.
struct ExpertStep {
  TensorView activation;
  Slots slots;
  WeightStack gate_up;
  WeightStack down;
  TensorView partial;
};

/// What Backend::mix_experts has besides.
struct MixStep {
  RouteStep routing;
  // Of the shared expert. With no columns in `gated` there is none.
  WeightStack gate_up;
  WeightStack down;
  TensorView gated;
};

/// Sorts the slots by expert and runs grouped GEMMs, on tensor cores if `fast`. It takes four
/// launches, and two more for each further slab of the hidden columns that `workspace` calls for.
cudaError_t add_sorted_experts(cudaStream_t stream, const ExpertStep& step,
                               std::span<std::byte> workspace, bool fast, Multiprocessors sms);

bool streamed_experts_serve(const ExpertStep& step, const MixStep* mix = nullptr);

/// Two launches for a step of few slots, which is bound by reading the chosen experts. With `mix`
/// they are all of Backend::mix_experts, though over two rows a warp are routed by a third.
cudaError_t add_streamed_experts(cudaStream_t stream, const ExpertStep& step,
                                 std::span<std::byte> workspace, int sm_count,
                                 const MixStep* mix = nullptr);

}  // namespace tandem::cuda
