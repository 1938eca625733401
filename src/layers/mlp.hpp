#pragma once

#include <optional>
#include <string>

#include "layers/linear.hpp"

namespace tandem {

/// down(silu(gate(x)) * up(x)), over this rank's part of `width`.
class Mlp final : public Sublayer {
 public:
  /// With `output_gate`, all is multiplied by the sigmoid of that module's one output.
  Mlp(Weights& weights, const std::string& module, Axis width, bool biased,
      const std::string& output_gate = "")
      : scratch_{2 * weights.range_of(width).size(), weights.range_of(width).size(),
                 output_gate.empty() ? 0 : 1},
        gate_up_(weights, {{module + ".gate_proj", width}, {module + ".up_proj", width}},
                 Axis::kHidden, biased),
        down_(weights, {{module + ".down_proj", Axis::kHidden}}, width, biased) {
    if (!output_gate.empty()) {
      output_gate_.emplace(weights, std::vector<Part>{{output_gate, Axis::kScalar}}, Axis::kHidden,
                           false);
    }
    weights.declare_work(scratch_.cols(), output_gate_ ? 5 : 3);
  }

  PartialOutput operator()(const Pass& pass, TensorView input) const override {
    const TensorView gated = scratch_.view(pass, kGated);
    gate_up_.project_gated(pass, input, scratch_.view(pass, kGateAndUp), gated);
    if (output_gate_) {
      output_gate_->project(pass, input, scratch_.view(pass, kOutputGate));
      pass.backend.gate(gated, scratch_.view(pass, kOutputGate));
    }
    return down_.contribute(pass, gated);
  }

  /// Unless it has biases or an output gate.
  SharedExpert as_shared_expert(const Pass& pass) const {
    return {gate_up_.weight(), down_.weight(), scratch_.view(pass, kGateAndUp),
            scratch_.view(pass, kGated)};
  }

 private:
  enum Cut { kGateAndUp, kGated, kOutputGate };

  ScratchCuts scratch_;
  Linear gate_up_;
  Linear down_;
  std::optional<Linear> output_gate_;
};

}  // namespace tandem
