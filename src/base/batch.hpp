#pragma once

#include <cstdint>

#include "base/range.hpp"
#include "base/sampling.hpp"

namespace tandem {

/// Tokens in one page of the KV cache.
inline constexpr int kPageTokens = 16;

/// Guessed tokens that one step may check. With the token before them they are as many rows as
/// either backend multiplies in one pass over the weights.
inline constexpr int32_t kMaxDraftTokens = 7;

/// In place of a token id: the token last sampled for this sequence's slot, which the host may
/// not have read yet.
inline constexpr int32_t kLastOutput = -1;

/// One sequence's part of a step: consecutive rows at consecutive positions.
struct BatchSequence {
  int32_t slot;  // indexes the per-sequence state kept on the device
  int32_t first_row;
  int32_t rows;
  int32_t start;          // the position of its first row
  int32_t prompt_tokens;  // positions from here on are output
  int32_t first_page;     // where its pages begin in Batch::pages
  SamplingSettings sampling;
  int32_t first_bias;  // in Batch::biases; no token has two
  int32_t bias_count;
  int32_t first_skipped;  // in Batch::skipped
  int32_t skipped_count;  // `start`, in a penalised sequence's first step; else 0

  /// Padding fills a step up to the size of a graph: one row at position 0, with no pages and
  /// default sampling. It stores no KV, touches no sampler state, and attention gives it zeros.
  constexpr bool is_padding() const { return slot < 0; }
  /// Whether its slot's history is still that of an earlier sequence.
  constexpr bool history_is_stale() const { return start == skipped_count; }
  constexpr int32_t position_of(int32_t row) const { return start + row - first_row; }
};

/// A step's plan as arrays in device memory, at addresses that depend only on the three counts.
struct Batch {
  int32_t row_count;
  int32_t sequence_count;
  int32_t logit_count;
  const int32_t* tokens;           // [row_count], each an id or kLastOutput
  const int32_t* sequence_of_row;  // [row_count]
  const int32_t* logit_rows;       // [logit_count], ascending: the rows to sample after
  const BatchSequence* sequences;  // [sequence_count]
  const int32_t* pages;            // position p is in pages[first_page + p / kPageTokens]
  const RankedToken* biases;       // to add to logits
  const int32_t* skipped;          // tokens that the prefix cache held, so that no step saw them
};

/// The rows whose attention this rank computes, as a batch of their own with no logit rows. Only
/// under DP attention are they fewer than all.
struct LaneBatch {
  Range rows;
  Batch batch;
};

}  // namespace tandem
