#pragma once

#include <initializer_list>
#include <vector>

#include "backend/backend.hpp"
#include "comm/communicator.hpp"
#include "layers/row_shares.hpp"

namespace tandem {

/// Everything that one forward pass works on. The views have a row for each token of the batch.
struct Pass {
  Backend& backend;
  Communicator& group;
  const Batch& batch;
  const DpBatch& dp_group;
  const SamplerState& sampler;
  TensorView residual;       // [hidden], fp32
  TensorView partial;        // [hidden], of the group's all-reduce type
  TensorView normed;         // [hidden], activations
  TensorView scratch;        // [ShardCost::scratch_cols], activations
  TensorView router_logits;  // [experts], fp32
  ExpertChoice* choices;     // [chosen experts]
  RowShares shares;
};

/// This rank's term of a sublayer's output.
struct PartialOutput {
  TensorView values;
  const float* bias = nullptr;  // the same on every rank, so it is added once, after the all-reduce
};

/// An attention or a feed-forward network, of which this rank holds a part.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  virtual PartialOutput operator()(const Pass& pass, TensorView input) const = 0;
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
