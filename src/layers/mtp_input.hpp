#pragma once

#include <string>

#include "layers/boundary.hpp"
#include "layers/linear.hpp"
#include "layers/token_tables.hpp"

namespace tandem {

/// The modules of a multi-token prediction layer.
struct MtpNames {
  std::string embedding_norm;
  std::string hidden_norm;
  std::string projection;
  std::string layer;  // ends in a dot
  std::string final_norm;
};

/// What a multi-token prediction layer takes in place of an embedding: a projection of its token's
/// embedding and the hidden state before that token, each after a norm.
class MtpInput {
 public:
  MtpInput(Weights& weights, const MtpNames& names, float epsilon)
      : scratch_{2 * weights.shape().hidden},
        own_(weights.range_of(Axis::kMtpInput)),
        embedding_norm_(weights, names.embedding_norm, epsilon),
        hidden_norm_(weights.norm(names.hidden_norm, Axis::kHidden)),
        projection_(weights, {{names.projection, Axis::kHidden}}, Axis::kMtpInput, false),
        epsilon_(epsilon) {
    weights.declare_work(scratch_.cols(), 8);
  }

  /// Row i takes `hidden[rows[i]]`, which may lie in `pass.normed`. Leaves the residual zero.
  PartialOutput operator()(const Pass& pass, const TokenTables& tables, TensorView hidden,
                           const int32_t* rows) const {
    const TensorView joined = scratch_.view(pass, 0);
    const TensorView before = joined.slice_cols({hidden.cols, joined.cols});
    pass.backend.gather_rows(hidden, rows, before);
    pass.backend.norm(before, data_of(hidden_norm_), epsilon_);
    pass.backend.zero(pass.residual);
    pass.backend.copy(embedding_norm_(pass, tables.embed_for_mtp(pass)),
                      joined.slice_cols({0, hidden.cols}));
    pass.backend.zero(pass.residual);
    return projection_.contribute(pass, joined.slice_cols(own_));
  }

 private:
  ScratchCuts scratch_;
  Range own_;
  Boundary embedding_norm_;
  const Buffer& hidden_norm_;
  Linear projection_;
  float epsilon_;
};

}  // namespace tandem
