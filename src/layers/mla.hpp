#pragma once

#include <optional>
#include <string>

#include "layers/linear.hpp"
#include "layers/rope.hpp"

namespace tandem {

/// DeepSeek's attention over this rank's heads. All heads derive their keys and values from one
/// latent for each token, and only that is cached.
class Mla final : public Sublayer {
 public:
  /// With `neighbours`, RoPE turns element 2i with 2i + 1.
  Mla(Weights& weights, const std::string& module, const Rope& rope, bool neighbours);

  PartialOutput operator()(const Pass& pass, TensorView input) const override;

 private:
  struct QueryExpansion {
    const Buffer& norm;
    Linear up;
  };
  struct IndexWeights {
    const KvCache& cache;
    IndexerShape shape;
    Linear queries;
    Linear key;
    const Buffer& norm_weight;
    const Buffer& norm_bias;
    Linear head_weights;
  };
  enum Cut { kDown, kQueries, kHeads, kAbsorbed, kIndexQueries, kIndexKey, kIndexWeights };

  TensorView queries_from(const Pass& pass, TensorView down) const;
  void attend_sparse(const Pass& pass, TensorView input, TensorView query_latent,
                     TensorView queries, TensorView heads) const;

  const KvCache& cache_;
  int32_t heads_;
  ScratchCuts scratch_;
  Linear down_;  // the queries, or their low-rank form; then the key
  std::optional<QueryExpansion> expansion_;
  std::optional<IndexWeights> index_;
  const Buffer& latent_norm_;
  const Weights::MatrixSlot& keys_;
  const Weights::MatrixSlot& values_;
  Linear output_;
  const Buffer& frequencies_;
  float amplitude_;
  bool neighbours_;
  float scale_;
};

}  // namespace tandem
