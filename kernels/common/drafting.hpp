#pragma once

// The bookkeeping of speculation, which Backend describes. Each function is one thread's part, and
// both backends run the same ones. The arrays of a batch lie in the worker's own memory, which is
// why these may complete them.

#include "kernels/common/sampling_math.hpp"

namespace tandem::drafting {

TANDEM_HOST_DEVICE inline void anchor_sequence(const Batch& batch, const SamplerState& state,
                                               int index) {
  auto& sequence = const_cast<BatchSequence&>(batch.sequences[index]);
  if (sequence.anchor == Anchor::kNone) return;
  const DraftSlot& slot = state.drafting[sequence.slot];
  sequence.start += slot.newest - (sequence.anchor == Anchor::kVerified ? slot.accepted + 1 : 0);
  int32_t* sequel = state.text_of(sequence.slot) + slot.newest + 1;
  for (int i = 0; i < kMaxDraftTokens; ++i) sequel[i] = slot.drafts.ids[i];
}

/// A row's `lanes` threads share the tokens that its sequence skipped.
TANDEM_HOST_DEVICE inline void load_token(const Batch& batch, const SamplerState& state, int row,
                                          int lane, int lanes) {
  const BatchSequence& sequence = batch.sequences[batch.sequence_of_row[row]];
  if (sequence.is_padding()) return;
  int32_t* text = state.text_of(sequence.slot);
  for (int at = lane; row == sequence.first_row && at < sequence.skipped_count; at += lanes) {
    text[at] = batch.skipped[sequence.first_skipped + at];
  }
  if (lane != 0) return;
  auto& token = const_cast<int32_t&>(batch.tokens[row]);
  int32_t& stored = text[batch.token_position(row)];
  token == kLastOutput ? token = stored : stored = token;
  if (batch.role == BatchRole::kTarget && row == sequence.first_row) {
    state.drafting[sequence.slot].newest = sequence.start + sequence.rows - sequence.drafts;
  }
}

TANDEM_HOST_DEVICE inline void move_logit_row(const Batch& batch, const SamplerState& state,
                                              int logit_row) {
  auto& row = const_cast<int32_t&>(batch.logit_rows[logit_row]);
  const BatchSequence& sequence = batch.sequences[batch.sequence_of_row[row]];
  if (sequence.anchor == Anchor::kVerified) row += state.drafting[sequence.slot].accepted;
}

/// A row's draw depends only on its logits, seed and position. So as long as the drafts before it
/// were the tokens drawn, it is the token that a step of its own would have given.
TANDEM_HOST_DEVICE inline void verify(const BatchSequence& sequence, const SamplerState& state,
                                      const SampledToken* drawn) {
  DraftSlot& slot = state.drafting[sequence.slot];
  int32_t* sequel = state.text_of(sequence.slot) + slot.newest;
  int32_t right = 0;
  for (; right < sequence.drafts && drawn[right].id == sequel[right]; ++right) {
    if (!sequence.sampling.penalised()) continue;
    ++state.history[int64_t{sequence.slot} * state.vocab_size + sequel[right]];
  }
  sequel[right] = drawn[right].id;
  slot.newest += right;
  slot.accepted = right;
  slot.drafts.count = 0;
}

TANDEM_HOST_DEVICE inline void keep_token(const Batch& batch, const SamplerState& state,
                                          const SampledToken* tokens, int logit_row) {
  const int32_t row = batch.logit_rows[logit_row];
  const BatchSequence& sequence = batch.sequences[batch.sequence_of_row[row]];
  if (sequence.is_padding()) return;
  const SampledToken& token = tokens[logit_row];
  if (batch.role == BatchRole::kTarget) {
    const bool is_last = row == sequence.first_row + sequence.rows - 1;
    if (is_last) verify(sequence, state, &token - sequence.drafts);
    return;
  }
  DraftSlot& slot = state.drafting[sequence.slot];
  const int32_t index = batch.token_position(row) - slot.newest;
  slot.drafts.count = index + 1;
  slot.drafts.ids[index] = token.id;
  // A drafter is right more often than it thinks.
  slot.drafts.chances[index] = token.finite != 0 ? expf(token.logprob / 2) : 0;
}

inline constexpr int32_t kShortestMatch = 2;
inline constexpr int32_t kLongestMatch = 16;

/// How many tokens up to position `end` equal those up to `newest`, above `end` itself. So the
/// greatest is the longest match, and of those the latest.
TANDEM_HOST_DEVICE inline uint64_t match_at(const int32_t* text, int32_t newest, int32_t end) {
  int32_t length = 0;
  while (length < kLongestMatch && length <= end && text[end - length] == text[newest - length]) {
    ++length;
  }
  return static_cast<uint64_t>(length) << 32 | static_cast<uint32_t>(end);
}

/// A match near the end shows a cycle, which the drafts go round again.
TANDEM_HOST_DEVICE inline void draft_from_match(const int32_t* text, uint64_t match,
                                                DraftSlot& slot) {
  const auto length = static_cast<int32_t>(match >> 32);
  const auto end = static_cast<int32_t>(match);
  if (length < kShortestMatch) return;
  slot.drafts.count = kMaxDraftTokens;
  for (int32_t i = 0; i < kMaxDraftTokens; ++i) {
    slot.drafts.ids[i] = text[end + 1 + i % (slot.newest - end)];
    const auto matched = static_cast<float>(length + i);
    slot.drafts.chances[i] = (matched - 1) / (matched + 1);
  }
}

}  // namespace tandem::drafting
