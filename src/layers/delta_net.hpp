#pragma once

#include <string>

#include "layers/linear.hpp"

namespace tandem {

/// Gated DeltaNet, a linear attention, over this rank's key heads and their value heads.
class DeltaNet final : public Sublayer {
 public:
  /// With `fused`, the projections are Qwen3-Next's two, whose parts take turns by key head.
  DeltaNet(Weights& weights, const std::string& module, bool fused, float epsilon);

  PartialOutput operator()(const Pass& pass, TensorView input) const override;

 private:
  enum Cut { kQkvz, kBa, kConvolved, kHeads };

  const RecurrentCache& cache_;
  ScratchCuts scratch_;
  Linear qkvz_;
  Linear ba_;  // apart, as quantised releases leave it in 16 bits
  const Buffer& taps_;
  const Buffer& log_rates_;
  const Buffer& step_bias_;
  const Buffer& norm_;
  Linear output_;
  float epsilon_;
};

}  // namespace tandem
