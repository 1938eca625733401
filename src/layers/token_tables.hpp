#pragma once

#include <string>

#include "layers/pass.hpp"
#include "layers/weights.hpp"

namespace tandem {

/// The embedding and the LM head, over this rank's token ids, of which a pipeline's inner
/// stages have none. Tied and on one rank, they are stored once.
class TokenTables {
 public:
  TokenTables(Weights& weights, const std::string& embedding, const std::string& head)
      : first_id_(weights.shard().embedding.begin),
        shared_(weights.shape().tied && weights.shard().embedding == weights.shard().vocab),
        embedding_(
            weights.matrix({{embedding + ".weight", Axis::kEmbedding}}, Axis::kHidden,
                           shared_ ? Weights::Use::kLookupAndLmHead : Weights::Use::kLookup)),
        head_(shared_ ? embedding_
                      : weights.matrix(
                            {{(weights.shape().tied ? embedding : head) + ".weight", Axis::kVocab}},
                            Axis::kHidden, Weights::Use::kLmHead)),
        first_mtp_id_(weights.shard().vocab.begin),
        mtp_embedding_(!weights.shard().mtp || weights.shard().embedding == weights.shard().vocab
                           ? embedding_
                           : weights.matrix({{embedding + ".weight", Axis::kVocab}}, Axis::kHidden,
                                            Weights::Use::kLookup)) {}

  /// Zeros for the tokens that other ranks hold.
  PartialOutput embed(const Pass& pass) const {
    pass.backend.embed(pass.batch, pass.sampler, *embedding_, first_id_, pass.partial);
    return {pass.partial};
  }

  /// The same on the last stage, which has a copy of the embedding if it has an MTP layer.
  PartialOutput embed_for_mtp(const Pass& pass) const {
    pass.backend.embed(pass.batch, pass.sampler, *mtp_embedding_, first_mtp_id_, pass.partial);
    return {pass.partial};
  }

  void compute_logits(Backend& backend, TensorView input, TensorView logits) const {
    backend.linear(input, *head_, nullptr, logits);
  }

 private:
  int64_t first_id_;
  bool shared_;
  const Weights::MatrixSlot& embedding_;
  const Weights::MatrixSlot& head_;
  int64_t first_mtp_id_;
  const Weights::MatrixSlot& mtp_embedding_;
};

}  // namespace tandem
