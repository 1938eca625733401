#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/batch.hpp"

namespace tandem {

/// Of each lane.
struct SchedulerLimits {
  int32_t sequences = 0;    // running at once
  int32_t step_tokens = 0;  // computed in one step
  int32_t context = 0;      // prompt and answer together; the pages must hold this many
  int32_t pages = 0;
  int32_t idle_pages = 0;   // kept only for their prefix; 0 turns the prefix cache off
  int32_t stages = 1;       // of the pipeline, each of which should have a step to work on
  int32_t least_chunk = 1;  // that prompts are cut to for the stages' sake
  int32_t lanes = 1;
  int32_t draft_tokens = 0;  // in one step; 0 turns speculation off

  /// Refuses a prompt that can never be answered.
  void check_prompt(size_t tokens) const;
};

/// What one sequence computes in a step.
struct SequenceStep {
  int32_t slot = 0;
  int32_t start = 0;  // the position of tokens[0]
  int32_t prompt_tokens = 0;
  int32_t logit_rows = 0;  // sample after each of the last this many tokens
  SamplingSettings sampling;
  std::vector<int32_t> tokens;  // ids, or kLastOutput
  std::vector<int32_t> pages;   // from position 0 to the last token
  std::vector<RankedToken> biases;
  /// The tokens before `start`, if the sampler needs them and has not seen them. A plan holds at
  /// most one context's worth.
  std::vector<int32_t> skipped;
  int32_t lane = 0;  // whose ranks hold its pages
};

/// How much of a step a plan asks for. When it is the first stage's turn at a shared head, all run
/// the step as kLayers, and then that stage runs it as kHead.
enum class Leg : uint8_t { kWhole, kLayers, kHead };

/// All that a rank needs to know in order to run a step.
struct StepPlan {
  int64_t step = 0;
  std::vector<SequenceStep> sequences;
  Leg leg = Leg::kWhole;
  std::string head_input;  // under kHead
};

struct StepResult {
  int64_t step = 0;
  std::vector<std::vector<SampledToken>> tokens;  // zero or more for each sequence of the plan
  std::string head_input;                         // in their place, after kLayers
};

}  // namespace tandem
