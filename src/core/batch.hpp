#pragma once

#include <cstdint>

#include "core/range.hpp"
#include "core/sampling.hpp"

namespace tandem {

/// Tokens in one page of the KV cache.
inline constexpr int kPageTokens = 16;

/// Drafts that a step may verify for one sequence. With the token before them they are as many rows
/// as either backend multiplies in one pass over the weights.
inline constexpr int32_t kMaxDraftTokens = 7;

/// In place of a token id: one that the device has for this sequence's slot, and that the host may
/// not have read yet. It is the token last sampled or, under speculation, any token or draft.
inline constexpr int32_t kLastOutput = -1;

/// In place of the token that a logit row is scored against: it is sampled. Below that,
/// kFirstMask - i means that it is sampled from the tokens that mask i allows.
inline constexpr int32_t kSampled = -1;
inline constexpr int32_t kFirstMask = -2;

/// A mask has a bit for each token id, from the lowest bit of its first word. 1 allows the token.
constexpr int64_t mask_words(int64_t vocab_size) { return (vocab_size + 31) / 32; }

/// What a sequence's `start` counts from. A step that is queued behind one with drafts cannot know
/// how many of those will be accepted.
enum class Anchor : int32_t {
  kNone,
  kNewest,    // the position of its slot's newest token
  kVerified,  // of the first row of its latest decode step; its logit row moves past accepted
              // drafts
};

/// The guesses at the tokens that follow a sequence's newest.
struct Drafts {
  int32_t count;
  int32_t ids[kMaxDraftTokens];
  /// A rough chance that each is right if those before it are. The scheduler calibrates it.
  float chances[kMaxDraftTokens];
};

/// A copy of a recurrent state, taken as it passes a multiple of kPageTokens.
struct Snapshot {
  int32_t state;
  int32_t position;  // 0 if none is wanted
};

inline constexpr int kSnapshotsInStep = 2;

/// A sequence's recurrent states, by their index in its DP group.
struct StateUse {
  int32_t own;
  int32_t from;  // `own`, or after a prefix hit a snapshot
  Snapshot snapshots[kSnapshotsInStep];
};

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
  int32_t skipped_count;  // `start` in a sequence's first step, if the device needs them; else 0
  int32_t drafts;         // its last so many rows, which enter its history only if accepted
  Anchor anchor;
  StateUse state;

  /// Padding fills a step up to the size of a graph: one row at position 0, or none, with no pages
  /// and default sampling. It stores no KV, touches no sampler state, and attention gives it zeros.
  constexpr bool is_padding() const { return slot < 0; }
  /// Whether its slot's history is still that of an earlier sequence.
  constexpr bool history_is_stale() const { return start == skipped_count; }
  constexpr int32_t position_of(int32_t row) const { return start + row - first_row; }
  constexpr bool is_draft(int32_t row) const { return row >= first_row + rows - drafts; }
};

/// The network that a batch runs through.
enum class BatchRole : int32_t { kTarget, kDraftModel, kMtp };

/// A step's plan as arrays in device memory, at addresses that depend only on the three counts.
/// With as many sequences as rows, none has more than 1 + kMaxDraftTokens rows.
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
  const int32_t* targets;  // [logit_count]: an id, kSampled or a mask; null if all are kSampled
  const uint32_t* masks;
  BatchRole role;
  /// For sparse attention: `pages` has an entry for each token, page * kPageTokens + offset.
  bool lists_tokens;
  /// A copy of `sequences` in host memory, or null. It is not anchored.
  const BatchSequence* host_sequences;

  /// The position of a row's token, which keys its draw. An MTP layer's row has the next one.
  constexpr int32_t token_position(int32_t row) const {
    return sequences[sequence_of_row[row]].position_of(row) + (role == BatchRole::kMtp ? 1 : 0);
  }
};

/// The rows whose attention this rank computes, as a batch of their own with no logit rows. Only
/// under DP attention are they fewer than all.
struct DpBatch {
  Range rows;
  Batch batch;
};

}  // namespace tandem
