#pragma once

#include <string>

#include "layers/linear.hpp"
#include "layers/rope.hpp"

namespace tandem {

struct AttentionStyle {
  Rope rope;
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;  // an RMSNorm on each query and key head
  bool gated = false;       // each head of q_proj also gives a gate for that head's output
  float norm_epsilon = 0;
};

/// Grouped-query attention over this rank's heads.
class Attention final : public Sublayer {
 public:
  Attention(Weights& weights, const std::string& module, const AttentionStyle& style);

  PartialOutput operator()(const Pass& pass, TensorView input) const override;

 private:
  enum Cut { kQkv, kHeads };

  const KvCache& cache_;
  ScratchCuts scratch_;
  Linear qkv_;
  Linear output_;
  const Buffer& query_norm_;
  const Buffer& key_norm_;
  const Buffer& frequencies_;
  const Buffer& first_query_;
  int32_t largest_group_ = 0;
  int32_t unturned_;
  bool gated_;
  float amplitude_;
  float norm_epsilon_;
  float scale_;
};

}  // namespace tandem
