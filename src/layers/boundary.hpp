#pragma once

#include <string>

#include "layers/pass.hpp"
#include "layers/weights.hpp"

namespace tandem {

/// The step between two sublayers, and the only place where a layer meets other ranks: it
/// completes the sum, adds it to the residual, and yields the next sublayer's normalised input.
class Boundary {
 public:
  Boundary(Weights& weights, const std::string& norm, float epsilon)
      : weight_(weights.vector({{norm + ".weight", Axis::kHidden}})), epsilon_(epsilon) {}

  /// Sets a sum off, so that it can travel while other rows are computed.
  static PartialSum send(const Pass& pass, const PartialSum& partial) {
    pass.group.begin_reduce(partial.sum);
    return partial;
  }

  TensorView operator()(const Pass& pass, const PartialSum& partial) const {
    pass.group.all_reduce(partial.sum);
    pass.backend.add_and_norm(partial.sum, partial.bias, pass.residual, data_of(weight_), epsilon_,
                              pass.normed);
    return pass.normed;
  }

 private:
  const Buffer& weight_;
  float epsilon_;
};

}  // namespace tandem
