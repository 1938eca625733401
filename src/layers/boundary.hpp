#pragma once

#include <string>

#include "layers/pass.hpp"
#include "layers/weights.hpp"

namespace tandem {

/// The step between two sublayers, and the only place where a layer meets other ranks: it
/// completes the all-reduce, adds it to the residual, and yields the next sublayer's normalised
/// input.
class Boundary {
 public:
  Boundary(Weights& weights, const std::string& norm, float epsilon)
      : weight_(weights.norm(norm, Axis::kHidden)), epsilon_(epsilon) {}

  /// Sets an all-reduce off, so that it can travel while other rows are computed.
  static void send(const Pass& pass, const PartialOutput& output) {
    pass.group.begin_reduce(output.values);
  }

  TensorView operator()(const Pass& pass, const PartialOutput& output) const {
    pass.backend.add_and_norm(pass.group.finish_reduce(output.values), output.bias, pass.residual,
                              data_of(weight_), epsilon_, pass.normed);
    return pass.normed;
  }

 private:
  const Buffer& weight_;
  float epsilon_;
};

}  // namespace tandem
