#pragma once

#include <cstdint>
#include <vector>

namespace tandem {

/// Latent attention caches one key for all heads: the latent, and then a rotary part.
struct LatentShape {
  int64_t width = 0;       // 0 in a model without latent attention
  int64_t rotary = 0;      // of the key, and of each query head
  int64_t plain = 0;       // the rest of a query head
  int64_t value = 0;       // of a head's output
  int64_t query_rank = 0;  // 0 if one product gives the queries
};

struct ExpertShape {
  int64_t count = 0;  // in each sparse layer; 0 in a dense model
  int64_t chosen = 0;
  int64_t width = 0;
  int64_t shared_width = 0;  // of the MLP that every token also passes through
  std::vector<bool> sparse;  // by layer: whether it has experts
};

/// The values of an FP8 weight that share one scale. 0 in a model without FP8 weights.
struct ScaleBlock {
  int64_t rows = 0;
  int64_t cols = 0;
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
  LatentShape latent;
  ExpertShape experts;
  ScaleBlock scale_block;
  bool tied = false;  // whether the head is the embedding

  bool is_sparse(int64_t layer) const { return experts.count > 0 && experts.sparse[layer]; }
};

}  // namespace tandem
