#pragma once

// The per-token arithmetic of sampling, shared so that a seed means the same on every backend.

#include <cmath>
#include <cstdint>

#include "kernels/common/op_arguments.hpp"

#ifdef __CUDACC__
#define TANDEM_HOST_DEVICE __host__ __device__
#else
#define TANDEM_HOST_DEVICE
#endif

namespace tandem {

/// A biased logit after penalties and temperature. `history` is the token's entry in SamplerState.
TANDEM_HOST_DEVICE inline float score_of(float logit, uint32_t history,
                                         const SamplingSettings& settings) {
  if (history != 0) {
    logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
    const uint32_t outputs = history & ~kInPrompt;
    if (outputs != 0) {
      logit -= settings.presence_penalty + settings.frequency_penalty * static_cast<float>(outputs);
    }
  }
  return settings.greedy() ? logit : logit / settings.temperature;
}

/// The score of a token that may not be drawn: below kBanned under any temperature and penalty.
inline constexpr float kMasked = -1e37F;

/// The tokens that a logit row may give. Scoring is a draw with one allowed, as log-probabilities
/// are the model's own.
struct AllowedTokens {
  int32_t only = kSampled;
  const uint32_t* mask = nullptr;

  TANDEM_HOST_DEVICE static AllowedTokens of(const Batch& batch, int logit_row, int vocab_size) {
    const int32_t target = batch.targets != nullptr ? batch.targets[logit_row] : kSampled;
    if (target > kFirstMask) return {target};
    return {kSampled, batch.masks + (kFirstMask - target) * mask_words(vocab_size)};
  }

  TANDEM_HOST_DEVICE bool all() const { return only == kSampled && mask == nullptr; }
  TANDEM_HOST_DEVICE bool has(int32_t id) const {
    return mask != nullptr ? (mask[id / 32] >> id % 32 & 1) != 0 : only == kSampled || id == only;
  }
};

/// The tokens up to a logit row's own that its sequence's history lacks: drafts, and in a drafter's
/// batch the newest token too. Penalties count them as output.
struct PendingTokens {
  const int32_t* ids = nullptr;
  int32_t count = 0;

  TANDEM_HOST_DEVICE static PendingTokens of(const Batch& batch, const SamplerState& state,
                                             int row) {
    const BatchSequence& sequence = batch.sequences[batch.sequence_of_row[row]];
    if (state.drafting == nullptr || !sequence.sampling.penalised()) return {};
    const int32_t newest = state.drafting[sequence.slot].newest;
    return {state.text_of(sequence.slot) + newest, batch.token_position(row) + 1 - newest};
  }

  TANDEM_HOST_DEVICE uint32_t times(int32_t id) const {
    uint32_t found = 0;
    for (int32_t i = 0; i < count; ++i) found += ids[i] == id ? 1 : 0;
    return found;
  }
};

/// SplitMix64's output function.
TANDEM_HOST_DEVICE inline uint64_t scramble(uint64_t x) {
  x += 0x9e37'79b9'7f4a'7c15;
  x = (x ^ (x >> 30)) * 0xbf58'476d'1ce4'e5b9;
  x = (x ^ (x >> 27)) * 0x94d0'49bb'1331'11eb;
  return x ^ (x >> 31);
}

/// Keys the noise of one draw. `position` is that of the row whose logits are sampled.
TANDEM_HOST_DEVICE inline uint64_t draw_key(uint64_t seed, int32_t position) {
  return scramble(scramble(seed) + static_cast<uint32_t>(position));
}

TANDEM_HOST_DEVICE inline uint32_t noise_bits(uint64_t key, int32_t id) {
  return static_cast<uint32_t>(scramble(key + static_cast<uint32_t>(id)) >> 32);
}

/// Standard Gumbel noise: the token with the highest score plus noise is an exact sample. Small
/// `bits` give large noise, so that floats are densest where winners are decided.
TANDEM_HOST_DEVICE inline float gumbel(uint32_t bits) {
  const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -logf(-log1pf(-uniform));
}

}  // namespace tandem
