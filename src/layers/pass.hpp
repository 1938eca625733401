#pragma once

#include <initializer_list>
#include <span>
#include <vector>

#include "backend/backend.hpp"
#include "comm/group.hpp"

namespace tandem {

/// Everything that one forward pass works on. The views have a row for each token of the batch.
struct Pass {
  Backend& backend;
  Group& group;
  const Batch& batch;
  const LaneBatch& lane;
  const SamplerState& sampler;
  std::span<const KvCache> caches;  // by layer
  TensorView residual;              // [hidden], fp32
  TensorView sum;                   // [hidden], of the group's sum type
  TensorView normed;                // [hidden], activations
  TensorView scratch;               // [Model::scratch_cols()], activations
  TensorView head_input;            // [logit rows, hidden], activations
  TensorView logits;                // [logit rows, this rank's vocabulary], fp32
  TensorView router_logits;         // [experts], fp32
  ExpertChoice* choices;            // [chosen experts]
};

/// This rank's term of a sublayer's output.
struct PartialSum {
  TensorView sum;
  const float* bias = nullptr;  // the same on every rank, so it is added once, after the sum
};

/// An attention or a feed-forward network, of which this rank holds a part.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  virtual int64_t scratch_cols() const = 0;
  virtual PartialSum operator()(const Pass& pass, TensorView input) const = 0;
};

/// The views that a sublayer cuts from the pass's scratch, each aligned for vector loads.
class ScratchCuts {
 public:
  ScratchCuts(std::initializer_list<int64_t> widths) {
    for (const int64_t width : widths) {
      cuts_.push_back({cols_, cols_ + width});
      cols_ += round_up(width, kAlignment);
    }
  }

  int64_t cols() const { return cols_; }
  TensorView view(const Pass& pass, size_t cut) const {
    return pass.scratch.slice_cols(cuts_[cut]);
  }

 private:
  static constexpr int64_t kAlignment = 64;

  std::vector<Range> cuts_;
  int64_t cols_ = 0;
};

}  // namespace tandem
