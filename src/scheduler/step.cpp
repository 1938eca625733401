#include "scheduler/step.hpp"

#include "base/error.hpp"

namespace tandem {

void SchedulerLimits::check_prompt(size_t tokens) const {
  if (tokens == 0) refuse("the prompt is empty; give at least one token");
  if (tokens >= static_cast<size_t>(context)) {
    refuse(
        "the prompt has {} tokens, and the context holds {} including the answer; shorten the "
        "prompt, or raise --max-model-len if the model and the memory allow",
        tokens, context);
  }
}

}  // namespace tandem
