#pragma once

#include <string>

#include "layers/linear.hpp"

namespace tandem {

/// down(silu(gate(x)) * up(x)), over this rank's FFN columns.
class Mlp {
 public:
  Mlp(Weights& weights, const std::string& module, bool biased)
      : width_(weights.range_of(Axis::kFfn).size()),
        scratch_{2 * width_, width_},
        gate_up_(weights, {{module + ".gate_proj", Axis::kFfn}, {module + ".up_proj", Axis::kFfn}},
                 Axis::kHidden, biased),
        down_(weights, {{module + ".down_proj", Axis::kHidden}}, Axis::kFfn, biased) {}

  int64_t scratch_cols() const { return scratch_.cols(); }

  PartialSum operator()(const Pass& pass, TensorView input) const {
    const TensorView gated = scratch_.second(pass);
    gate_up_.project_gated(pass, input, scratch_.first(pass), gated);
    return down_.contribute(pass, gated);
  }

 private:
  int64_t width_;
  ScratchPair scratch_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace tandem
