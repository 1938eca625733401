#pragma once

#include <cstdint>
#include <span>

#include "core/tensor_view.hpp"
#include "kernels/common/delta_rule.hpp"
#include "kernels/common/op_arguments.hpp"
#include "kernels/cpu/kv_page.hpp"
#include "kernels/cpu/packed_matrix.hpp"

namespace tandem::cpu {

/// One head of one token.
struct Query {
  const float* vector;  // [key_dim]; over a latent cache, only [value_dim]
  const float* rotary;  // over a latent cache, the rest
  float* out;           // [value_dim]
  int32_t visible;      // how many positions it attends to
};

/// A query's softmax over the positions so far.
struct Softmax {
  float max;
  float sum;
};

inline constexpr int kMaxTileQueries = 32;
/// Positions scored between two updates of the softmax. Their pages stay in cache while every
/// query of the tile reads them.
inline constexpr int kChunkTokens = 4 * kPageTokens;

/// Queries that read the same KV head of the same sequence, in order of position.
///
/// A context may be given in consecutive windows of whole chunks. `out` and `softmax` carry the
/// state between them, and `out` is finished by the window that reaches the last query.
struct AttentionTile {
  std::span<const Query> queries;  // at most kMaxTileQueries
  Softmax* softmax;                // one for each query
  Range window;
  const int32_t* pages;  // of the window
  float scale;
};

/// One row's part of an Indexer's scoring.
struct IndexScoring {
  const float* queries;  // [heads, key_dim]
  const float* weights;  // [heads]
  int32_t heads;
  const int32_t* pages;
  Range tokens;   // from the start of a page
  float* scores;  // by position
};

/// One token's update of one value head of Gated DeltaNet.
struct DeltaToken {
  int32_t key_dim;
  int32_t value_dim;
  const float* query;
  const float* key;
  const float* value;  // null if `correction` is given
  float beta;
  float decay;
  float* correction;  // beta * (value - Sᵀkey), of the decayed S
  float* out;
};

struct LogitSummary {
  float max;
  float exp_sum;  // of logit - max; NaN if any logit is not finite
};

/// The kernels that are compiled once for each instruction set. All run on the calling thread.
///
/// Each output's additions are in an order that its neighbours do not affect, so a
/// row's result is the same, bit for bit, in any batch and with any number of threads.
struct VectorKernels {
  const char* instruction_set;
  int64_t block_rows;  // of the PackedMatrix that `multiply` takes
  /// Whether it multiplies a bfloat16 weight faster by an x of that type, which it then takes.
  bool takes_bfloat16;

  /// The columns of out = x · weightᵀ + bias that `blocks` of the weight produce.
  void (*multiply)(TensorView x, const PackedMatrix& weight, Range blocks, const float* bias,
                   TensorView out);
  /// Rounds a row of x for a grouped weight, which `multiply` then takes in a view of kInt8. Null
  /// where the instruction set has no integer dot products.
  void (*round_row)(const float* x, const PackedMatrix& weight, std::byte* out);
  void (*attend)(const AttentionTile& tile, const HeadPages& head);
  void (*score_index)(const IndexScoring& op, const HeadPages& keys);
  /// silu of the taps times `inputs` [kConvTaps], where null stands for zeros.
  void (*convolve)(const float* const* inputs, const float* taps, int64_t channels, float* out);
  void (*delta_step)(const DeltaToken& token, float* matrix);
  void (*add)(const float* addend, float* total, int64_t count);
  void (*add_weighted)(const float* addend, float weight, float* total, int64_t count);
  void (*rms_norm)(const float* x, const float* weight, float epsilon, float* out, int64_t count);
  void (*swiglu)(const float* gate, const float* up, float* out, int64_t count);
  LogitSummary (*summarise)(const float* logits, int64_t count);
};

/// For the best instruction set that this processor has.
VectorKernels select_vector_kernels();

}  // namespace tandem::cpu
