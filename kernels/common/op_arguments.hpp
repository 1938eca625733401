#pragma once

// The plain structs that both backends' kernels take. Every pointer is to device memory.

#include <cstddef>
#include <cstdint>

#include "core/batch.hpp"
#include "core/dtype.hpp"

namespace tandem {

/// One layer's keys and values. The arrangement inside a page is the backend's own. A page holds
/// stale bytes, NaN included, wherever its present owner has stored nothing.
///
/// In kFloat8, each token of each head has two 16-bit scales: for its key and its value, or for its
/// latent and its rotary part. A scale is the part's largest magnitude over kLargestFloat8, so none
/// needs calibration, and it is NaN if the part holds one.
struct KvCache {
  static constexpr size_t kScaleBytes = 4;

  void* data;
  DType type;
  int32_t kv_heads;
  int32_t head_dim;
  /// Above 0 in a latent cache. That has at most one head, and stores only keys: a token's value
  /// is the first `latent_dim` elements of its key, and the rest is its rotary part.
  int32_t latent_dim = 0;

  constexpr size_t page_bytes() const {
    const size_t values = size_t{latent_dim > 0 ? 1U : 2U} * head_dim * size_of(type);
    return (values + (type == DType::kFloat8 ? kScaleBytes : 0)) * kv_heads * kPageTokens;
  }
};

/// Rotary embedding over split halves: element i turns with element i + rotary_dim / 2.
struct Rotation {
  const float* frequencies;  // [rotary_dim / 2]; the angle is position * frequency, in fp32
  float amplitude;           // multiplies cos and sin
  const float* query_norm;   // [head_dim] or null: an RMSNorm of each head, before turning
  const float* key_norm;     // [head_dim] or null
  float norm_epsilon;
  int32_t unturned = 0;  // a head's last so many elements; the rest is its rotary_dim
};

/// MLA's turn of a key's rotary part and of each query's, and the latent's RMSNorm.
struct MlaRotation {
  const float* frequencies;  // [rotary / 2]
  float amplitude;
  bool neighbours;           // element 2i turns with 2i + 1, and not i with i + rotary / 2
  const float* latent_norm;  // [latent_dim]
  float norm_epsilon;
};

inline constexpr int kMaxIndexHeads = 64;
inline constexpr int kMaxIndexDim = 128;

/// DeepSeek's sparse attention. A token scores the sum over heads of weight * relu(query · key),
/// and a row attends to the best `top`. The earliest token wins a tie.
struct Indexer {
  KvCache keys;  // a latent cache with no rotary part
  int32_t heads;
  int32_t top;
  // A key passes a LayerNorm. Then it and each query turn their first `rotary_dim`, in halves.
  const float* norm_weight;
  const float* norm_bias;
  float norm_epsilon;
  int32_t rotary_dim;
  const float* frequencies;
  float amplitude;
};

/// How a token's experts follow from its router logits. The lowest index wins every tie.
///
/// A score is the softmax of the logits, or each one's sigmoid. Experts are ranked by score plus
/// `bias`, within the `kept_groups` best of `groups` runs of consecutive experts. A weight is the
/// score alone, over the chosen scores' sum plus 1e-20 if `normalise`, times `scale`.
struct Router {
  int32_t chosen;  // experts for each token; the kept groups hold at least as many
  bool sigmoid = false;
  const float* bias = nullptr;  // [experts] or null
  int32_t groups = 1;           // divides the experts
  int32_t kept_groups = 1;
  int32_t group_leaders = 1;  // a group ranks by the sum of its best 1 or 2
  bool normalise = false;
  float scale = 1;
};

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosenExperts = 32;

struct ExpertChoice {
  int32_t expert;  // -1 in a padding row
  float weight;
};

/// Which query heads read which KV head. Uneven shards mix group sizes on one rank.
struct HeadGroups {
  const int32_t* first_query;  // [kv_heads + 1]; head k serves first_query[k] to first_query[k + 1]
  int32_t largest;             // the most query heads that one KV head serves
};

/// Where a slot's sequence stands under speculation.
struct DraftSlot {
  int32_t newest;    // the position of its newest token; its history holds all before that
  int32_t accepted;  // of the drafts in its latest step
  Drafts drafts;
};

/// What the sampler remembers of each slot between steps.
struct SamplerState {
  int32_t* last_output;  // [slots]
  uint32_t* history;     // [slots, vocab_size]: kInPrompt, plus the times a token was output
  int32_t vocab_size;
  // Null without speculation.
  DraftSlot* drafting = nullptr;  // [slots]
  int32_t* texts = nullptr;       // [slots, text_stride]: the token or draft at each position
  int64_t text_stride = 0;

  constexpr int32_t* text_of(int32_t slot) const { return texts + slot * text_stride; }
};

inline constexpr uint32_t kInPrompt = 0x8000'0000;

/// One shard's report on one logit row: all that ranks exchange in order to sample from it.
struct Proposal {
  float max_logit;  // -infinity for an empty shard
  float exp_sum;    // of logit - max_logit
  int32_t finite;   // 0 if a logit was NaN or infinite; the other fields then mean nothing
  int32_t top_count;
  int32_t candidate_count;
  RankedToken top[kMaxTopLogprobs];  // the shard's best `top_logprobs` logits, best first
  int32_t ids[kMaxCandidates];
  float logits[kMaxCandidates];
  float scores[kMaxCandidates];  // after penalties and temperature
};

/// One shard's likelihoods in one logit row, as multiples of the row's best token's.
struct Masses {
  float total;
  float above[kMaxCandidates];  // of the tokens likelier than each of the row's contenders
};

}  // namespace tandem
