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
  /// Under DP attention, this tells which ranks hold the terms and which need the result.
  enum class Place { kBeforeAttention, kAfterAttention, kEndOfStage, kElsewhere };

  Boundary(Weights& weights, const std::string& norm, float epsilon,
           Place place = Place::kElsewhere)
      : weight_(weights.norm(norm, Axis::kHidden)), epsilon_(epsilon), place_(place) {}

  /// Sets an all-reduce off, so that it can travel while other rows are computed.
  static void send(const Pass& pass, const PartialOutput& output) {
    pass.group.begin_reduce(output.values);
  }

  TensorView operator()(const Pass& pass, const PartialOutput& output) const {
    if (pass.shares.on()) return in_shares(pass, output);
    pass.backend.add_and_norm(pass.group.finish_reduce(output.values), output.bias, pass.residual,
                              data_of(weight_), epsilon_, pass.normed);
    return pass.normed;
  }

 private:
  TensorView in_shares(const Pass& pass, const PartialOutput& output) const {
    const auto among = [&](Place of_attention) {
      return place_ == of_attention ? RowShares::Among::kDpGroup : RowShares::Among::kAll;
    };
    const Range own = pass.shares.own();
    pass.shares.reduce_scatter(among(Place::kAfterAttention), output.values);
    pass.backend.add_and_norm(output.values.slice_rows(own), output.bias,
                              pass.residual.slice_rows(own), data_of(weight_), epsilon_,
                              pass.normed.slice_rows(own));
    if (place_ != Place::kEndOfStage)
      pass.shares.gather(among(Place::kBeforeAttention), pass.normed);
    return pass.normed;
  }

  const Buffer& weight_;
  float epsilon_;
  Place place_;
};

}  // namespace tandem
