#pragma once

#include <string>

#include "layers/pass.hpp"
#include "layers/weights.hpp"

namespace tandem {

/// The embedding and the output head, over this rank's token ids. Tied, they are stored once.
class Vocabulary {
 public:
  Vocabulary(Weights& weights, const std::string& embedding, const std::string& head, bool tied)
      : first_id_(weights.range_of(Axis::kVocab).begin),
        embedding_(weights.matrix({{embedding + ".weight", Axis::kVocab}}, Axis::kHidden,
                                  tied ? Weights::Use::kBoth : Weights::Use::kLookup)),
        head_(tied ? embedding_
                   : weights.matrix({{head + ".weight", Axis::kVocab}}, Axis::kHidden)),
        scratch_{weights.shape().hidden} {}

  int64_t scratch_cols() const { return scratch_.cols(); }

  /// Starts the residual stream.
  PartialSum embed(const Pass& pass) const {
    pass.backend.zero(pass.residual);
    pass.backend.embed(pass.batch, pass.sampler, *embedding_, first_id_, pass.sum);
    return {pass.sum};
  }

  /// Fills `pass.logits` from the rows of `hidden` that are to be sampled.
  void predict(const Pass& pass, TensorView hidden) const {
    const TensorView wanted = scratch_.view(pass, 0).first_rows(pass.batch.logit_count);
    pass.backend.gather_rows(hidden, pass.batch.logit_rows, wanted);
    pass.backend.linear(wanted, *head_, nullptr, pass.logits);
  }

 private:
  int64_t first_id_;
  const Weights::MatrixSlot& embedding_;
  const Weights::MatrixSlot& head_;
  ScratchCuts scratch_;
};

}  // namespace tandem
