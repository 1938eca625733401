#pragma once

#include <vector>

#include "layers/pass.hpp"
#include "layers/weights.hpp"

namespace tandem {

/// Projections of one input, named as modules: "….q_proj" for "….q_proj.weight" and ".bias".
class Linear {
 public:
  Linear(Weights& weights, const std::vector<Part>& modules, Axis inputs, bool biased);

  /// For a weight split by rows: this rank's outputs, complete.
  void project(const Pass& pass, TensorView input, TensorView out) const;
  /// For a gate and an up projection: silu(gate) * up. `scratch` has room for both.
  void project_gated(const Pass& pass, TensorView input, TensorView scratch, TensorView out) const;
  /// For a weight split by columns: this rank's term of every output.
  PartialOutput contribute(const Pass& pass, TensorView input) const;

  /// For an op that does more than multiply. It has no bias.
  const Matrix& weight() const { return *weight_; }

 private:
  const Weights::MatrixSlot& weight_;
  const Buffer& bias_;
};

}  // namespace tandem
