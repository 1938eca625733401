#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/batch.hpp"
#include "core/range.hpp"
#include "tandem/options.hpp"

namespace tandem {

struct DraftSettings {
  Speculation source = Speculation::kNone;
  int32_t most = 0;  // for a sequence in a step
  bool adaptive = true;
  /// Until steps are measured: so many more rows are taken to double the time of a step of one.
  int32_t doubling_rows = 8;

  bool on() const { return source != Speculation::kNone; }
};

/// Of each DP group.
struct SchedulerLimits {
  int32_t sequences = 0;    // running at once
  int32_t step_tokens = 0;  // that all DP groups share in a step; a multiple of their number
  int32_t context = 0;      // prompt and answer together; the pages must hold this many
  int32_t pages = 0;
  int32_t idle_pages = 0;   // kept only for their prefix; 0 turns the prefix cache off
  int32_t stages = 1;       // of the pipeline, each of which should have a step to work on
  int32_t least_chunk = 1;  // that prompts are cut to for the stages' sake
  int32_t dp_groups = 1;
  DraftSettings drafts;
  /// Whether each sequence has a recurrent state, so that a prefix hit needs a snapshot of one.
  bool recurrent = false;
  int32_t snapshots = 0;  // states beyond those of the `sequences`

  /// Refuses a prompt that can never be answered.
  void check_prompt(size_t tokens) const;
};

/// What the drafter does for a sequence once a step has sampled.
struct DraftRequest {
  int32_t count = 0;  // for the next step to verify
  /// The tokens that a draft model reads first: up to the newest or, if it is to draft nothing,
  /// from `start` on.
  int32_t rows = 0;
  int32_t start = 0;
  /// For an MTP layer: the token after the step's last, if the step does not sample it.
  int32_t next_token = kLastOutput;
};

/// What one sequence computes in a step.
struct SequenceStep {
  int32_t slot = 0;
  int32_t start = 0;  // the position of tokens[0]
  int32_t prompt_tokens = 0;
  int32_t logit_rows = 0;  // sample after each of the last this many tokens
  SamplingSettings sampling;
  std::vector<int32_t> tokens;  // ids, or kLastOutput
  /// Its pages up to the last token: the first `kept_pages` that its slot had, and then these.
  std::vector<int32_t> pages;
  std::vector<RankedToken> biases;
  /// The tokens before `start`, if the sampler or the drafter needs them and has not seen them. A
  /// plan holds at most one context's worth.
  std::vector<int32_t> skipped;
  int32_t dp_group = 0;  // whose ranks hold its pages
  int32_t kept_pages = 0;
  /// Its first logit rows give these tokens, with their log-probabilities, and draw none.
  std::vector<int32_t> targets;
  bool masked = false;  // whether each other logit row waits for a mask
  Anchor anchor = Anchor::kNone;
  int32_t drafts = 0;  // the last of `tokens`
  DraftRequest next_drafts;
  StateUse state{};

  bool draws() const { return logit_rows > std::ssize(targets); }
};

/// The command for a forward pass. Unless a sequence is masked, the step then samples at once.
struct StepPlan {
  int64_t step = 0;
  std::vector<SequenceStep> sequences;
};

/// The command that ends a step with masked sequences, before any other starts.
struct SampleCommand {
  std::vector<uint32_t> masks;  // [masked rows, mask_words], in the plan's order
};

struct StepResult {
  int64_t step = 0;
  /// For each sequence of the plan: a token for each logit row, up to the first wrong draft.
  std::vector<std::vector<SampledToken>> tokens;
  std::vector<Drafts> drafts;  // under speculation, likewise
  /// Zero if the step also set something up, and so says nothing about later ones.
  double seconds = 0;
  double drafting_seconds = 0;  // of those
};

/// A pipeline fills and drains for as long as its largest step takes, so prompts go in several
/// chunks for each stage.
inline constexpr int64_t kChunksPerStage = 4;

/// The prompt tokens for a pipeline's next step, of the `left` that wait.
constexpr int64_t prompt_chunk(int64_t left, int64_t stages, int64_t least) {
  return std::max(ceil_div(left, kChunksPerStage * stages), least);
}

}  // namespace tandem
