#pragma once

#include <cstdint>

namespace tandem {

inline constexpr int kMaxTopLogprobs = 20;
/// The largest top-k that ranks settle by exchanging candidates in place of whole logit rows.
inline constexpr int kMaxCandidates = 64;

inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxStopTokens = 512;  // half for the request's, half for the model's own
/// The bias that rules a token out.
inline constexpr float kBanned = -1e30F;

/// A request's sampling options with every default filled in. They apply in transformers' order:
/// logit biases, penalties, temperature, top-k, top-p, min-p.
struct SamplingSettings {
  uint64_t seed = 0;
  float temperature = 0;  // 0 is greedy; the lowest id wins a tie
  float top_p = 1;        // keeps a token if the strictly likelier ones hold less than this
  float min_p = 0;        // keeps a token at least this fraction as likely as the best
  int32_t top_k = 0;      // keeps a token if fewer than this are strictly likelier; 0 keeps all
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  int32_t top_logprobs = 0;

  constexpr bool greedy() const { return temperature == 0; }
  constexpr bool penalised() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
  constexpr bool filtered() const { return !greedy() && (top_k > 0 || top_p < 1 || min_p > 0); }
  // A filtered row is exactly one of these three.
  constexpr bool keeps_few() const { return filtered() && top_k > 0 && top_k <= kMaxCandidates; }
  constexpr bool needs_masses() const { return filtered() && top_k == 0; }
  constexpr bool needs_whole_row() const { return filtered() && top_k > kMaxCandidates; }
};

struct RankedToken {
  int32_t id;
  float value;
};

/// The outcome for one logit row.
struct SampledToken {
  int32_t id;
  float logprob;
  int32_t finite;  // 0 if a logit was NaN or infinite; `id` is then 0
  int32_t top_count;
  RankedToken top[kMaxTopLogprobs];  // log-probabilities, best first, lowest id first on a tie
};

}  // namespace tandem
