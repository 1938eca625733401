#pragma once

#include <span>

#include "backend/backend.hpp"
#include "comm/group.hpp"

namespace tandem {

/// Everything that one forward pass works on. The views have a row for each token of the batch.
struct Pass {
  Backend& backend;
  Group& group;
  const Batch& batch;
  const SamplerState& sampler;
  std::span<const KvCache> caches;  // by layer
  TensorView residual;              // [hidden], fp32
  TensorView sum;                   // [hidden], of the group's sum type
  TensorView normed;                // [hidden], activations
  TensorView scratch;               // [Model::scratch_cols()], activations
  TensorView logits;                // [logit rows, this rank's vocabulary], fp32
};

/// This rank's term of a sublayer's output.
struct PartialSum {
  TensorView sum;
  const float* bias = nullptr;  // the same on every rank, so it is added once, after the sum
};

/// Two views that a sublayer cuts from the pass's scratch, each aligned for vector loads.
struct ScratchPair {
  int64_t first_cols;
  int64_t second_cols;

  static constexpr int64_t kAlignment = 64;

  int64_t cols() const { return second_begin() + round_up(second_cols, kAlignment); }
  TensorView first(const Pass& pass) const { return pass.scratch.slice_cols({0, first_cols}); }
  TensorView second(const Pass& pass) const {
    return pass.scratch.slice_cols({second_begin(), second_begin() + second_cols});
  }
  int64_t second_begin() const { return round_up(first_cols, kAlignment); }
};

}  // namespace tandem
