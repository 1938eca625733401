#pragma once

#include <string>

#include "layers/linear.hpp"

namespace tandem {

/// down(silu(gate(x)) * up(x)), over this rank's part of `width`.
class Mlp final : public Sublayer {
 public:
  Mlp(Weights& weights, const std::string& module, Axis width, bool biased)
      : scratch_{2 * weights.range_of(width).size(), weights.range_of(width).size()},
        gate_up_(weights, {{module + ".gate_proj", width}, {module + ".up_proj", width}},
                 Axis::kHidden, biased),
        down_(weights, {{module + ".down_proj", Axis::kHidden}}, width, biased) {
    weights.declare_work(scratch_.cols(), 3);
  }

  PartialOutput operator()(const Pass& pass, TensorView input) const override {
    const TensorView gated = scratch_.view(pass, kGated);
    gate_up_.project_gated(pass, input, scratch_.view(pass, kGateAndUp), gated);
    return down_.contribute(pass, gated);
  }

 private:
  enum Cut { kGateAndUp, kGated };

  ScratchCuts scratch_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace tandem
