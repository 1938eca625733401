#pragma once

#include <string>

#include "layers/pass.hpp"
#include "layers/weights.hpp"

namespace tandem {

/// The embedding and the output head, over this rank's token ids, of which a pipeline's inner
/// stages have none. Tied and on one rank, they are stored once.
class TokenTables {
 public:
  TokenTables(Weights& weights, const std::string& embedding, const std::string& head)
      : first_id_(weights.shard().embedding.begin),
        shared_(weights.shape().tied && weights.shard().embedding == weights.shard().vocab),
        embedding_(weights.matrix({{embedding + ".weight", Axis::kEmbedding}}, Axis::kHidden,
                                  use_of_embedding(weights))),
        head_(shared_ ? embedding_
                      : weights.matrix(
                            {{(weights.shape().tied ? embedding : head) + ".weight", Axis::kVocab}},
                            Axis::kHidden)) {}

  /// Zeros for the tokens that other ranks hold.
  PartialSum embed(const Pass& pass) const {
    pass.backend.embed(pass.batch, pass.sampler, *embedding_, first_id_, pass.sum);
    return {pass.sum};
  }

  void predict(const Pass& pass) const {
    pass.backend.linear(pass.head_input, *head_, nullptr, pass.logits);
  }

 private:
  /// A head that two stages share counts as read by the last.
  Weights::Use use_of_embedding(const Weights& weights) const {
    const bool last_stage = weights.shard().layers.end == weights.shape().layers;
    return shared_ && last_stage ? Weights::Use::kBoth : Weights::Use::kLookup;
  }

  int64_t first_id_;
  bool shared_;
  const Weights::MatrixSlot& embedding_;
  const Weights::MatrixSlot& head_;
};

}  // namespace tandem
