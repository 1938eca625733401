#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/weight_format.hpp"

namespace tandem {

struct Quantization;

/// MLA caches one key for all heads: the latent, and then a rotary part.
struct MlaShape {
  int64_t width = 0;       // 0 in a model without MLA
  int64_t rotary = 0;      // of the key, and of each query head
  int64_t plain = 0;       // the rest of a query head
  int64_t value = 0;       // of a head's output
  int64_t query_rank = 0;  // 0 if one GEMM gives the queries
};

/// Of DeepSeek's sparse attention.
struct IndexerShape {
  int64_t heads = 0;  // 0 in a model without it
  int64_t head_dim = 0;
  int64_t top = 0;
  int64_t context = 0;  // the most tokens to choose from
};

/// Of Gated DeltaNet.
struct DeltaShape {
  int64_t key_heads = 0;    // 0 in a model without it
  int64_t value_heads = 0;  // a multiple of key_heads
  int64_t key_dim = 0;
  int64_t value_dim = 0;
};

struct ExpertShape {
  int64_t count = 0;  // in each sparse layer; 0 in a dense model
  int64_t chosen = 0;
  int64_t width = 0;
  int64_t shared_width = 0;  // of the MLP that every token also passes through
  std::vector<bool> sparse;  // by layer: whether it has experts
};

/// Of a layer or the embedding.
struct PartSize {
  double active_values = 0;  // that a token is multiplied by
  double bytes = 0;
};

/// The sizes of a model that decide how it is divided.
struct ModelShape {
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t query_heads = 0;
  int64_t kv_heads = 0;  // divides query_heads
  int64_t head_dim = 0;  // of a cached key
  int64_t ffn = 0;
  int64_t vocab = 0;
  MlaShape latent;
  IndexerShape indexer;
  DeltaShape delta;
  ExpertShape experts;
  WeightFormat quantization;                   // of the weights that are quantised, if any are
  std::shared_ptr<const Quantization> scheme;  // behind that
  bool tied = false;                           // whether the LM head is the embedding
  bool mtp = false;            // whether its multi-token prediction layer runs, after the last one
  bool norms_add_one = false;  // whether an RMSNorm multiplies by 1 + weight
  int32_t drafts = 0;          // the most that a step verifies for a sequence
  // From a dry run. Only pipelines need them.
  std::vector<PartSize> layer_sizes;
  PartSize table_size;

  bool is_recurrent() const { return delta.key_heads > 0; }
  /// The MTP layer is like the last one.
  bool is_sparse(int64_t layer) const {
    return experts.count > 0 && experts.sparse[std::min(layer, layers - 1)];
  }
};

}  // namespace tandem
