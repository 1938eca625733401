#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/batch.hpp"

namespace tandem {

struct SchedulerLimits {
  int32_t sequences = 0;    // running at once
  int32_t step_tokens = 0;  // computed in one step
  int32_t context = 0;      // prompt and answer together; the pages must hold this many
  int32_t pages = 0;
  int32_t idle_pages = 0;  // kept only for their prefix; 0 turns the prefix cache off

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
};

/// All that a rank needs to know in order to run a step.
struct StepPlan {
  int64_t step = 0;
  std::vector<SequenceStep> sequences;
};

struct StepResult {
  int64_t step = 0;
  std::vector<std::vector<SampledToken>> tokens;  // zero or more for each sequence of the plan
};

/// The form in which a plan travels between ranks, which all run the same build.
void append_plan(const StepPlan& plan, std::string& bytes);
StepPlan read_plan(std::string_view bytes);

}  // namespace tandem
