#include "scheduler/step.hpp"

#include <span>

#include "base/error.hpp"

namespace tandem {
namespace {

/// Visits a plan's memory in wire order. Each list's length precedes it, so a reader can size it.
template <typename Plan>
void visit_bytes(Plan& plan, const auto& visit) {
  const auto value = [&](auto& field) { visit(std::span(&field, 1)); };
  const auto length = [&](auto& values) {
    auto count = static_cast<uint32_t>(values.size());
    value(count);
    if constexpr (!std::is_const_v<Plan>) values.resize(count);
  };
  const auto list = [&](auto& values) {
    length(values);
    visit(std::span(values));
  };
  value(plan.step);
  length(plan.sequences);
  for (auto& sequence : plan.sequences) {
    value(sequence.slot);
    value(sequence.start);
    value(sequence.prompt_tokens);
    value(sequence.logit_rows);
    value(sequence.sampling);
    list(sequence.tokens);
    list(sequence.pages);
    list(sequence.biases);
    list(sequence.skipped);
  }
}

}  // namespace

void SchedulerLimits::check_prompt(size_t tokens) const {
  if (tokens == 0) refuse("the prompt is empty; give at least one token");
  if (tokens >= static_cast<size_t>(context)) {
    refuse(
        "the prompt has {} tokens, and the context holds {} including the answer; shorten the "
        "prompt, or raise --max-model-len if the model and the memory allow",
        tokens, context);
  }
}

void append_plan(const StepPlan& plan, std::string& bytes) {
  visit_bytes(plan, [&](auto field) {
    bytes.append(reinterpret_cast<const char*>(field.data()), field.size_bytes());
  });
}

StepPlan read_plan(std::string_view bytes) {
  StepPlan plan;
  visit_bytes(plan, [&](auto field) {
    if (bytes.size() < field.size_bytes()) {
      fail(ErrorKind::kRank, "rank 0 sent a plan in another format; run one build on all hosts");
    }
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(field.data()), field.size_bytes()));
  });
  return plan;
}

}  // namespace tandem
