#include "worker/batch_arrays.hpp"

#include <algorithm>

namespace tandem {

BatchArrays::BatchArrays(Arena& arena, const SchedulerLimits& limits)
    : sequences_(arena.take<BatchSequence>(limits.sequences)),
      tokens_(arena.take<int32_t>(limits.step_tokens)),
      sequence_of_row_(arena.take<int32_t>(limits.step_tokens)),
      logit_rows_(arena.take<int32_t>(max_logit_rows(limits))),
      pages_(arena.take<int32_t>(limits.sequences * ceil_div(limits.context, kPageTokens))) {}

BatchArrays::Filled BatchArrays::fill(const StepPlan& plan, const BatchArrays& device) const {
  Batch batch{.tokens = device.tokens_,
              .sequence_of_row = device.sequence_of_row_,
              .logit_rows = device.logit_rows_,
              .sequences = device.sequences_,
              .pages = device.pages_};
  int32_t* next_page = pages_;
  for (const SequenceStep& step : plan.sequences) {
    const auto rows = static_cast<int32_t>(step.tokens.size());
    sequences_[batch.sequence_count] = {.slot = step.slot,
                                        .first_row = batch.row_count,
                                        .rows = rows,
                                        .start = step.start,
                                        .prompt_tokens = step.prompt_tokens,
                                        .first_page = static_cast<int32_t>(next_page - pages_),
                                        .sampling = step.sampling};
    std::ranges::copy(step.tokens, tokens_ + batch.row_count);
    std::fill_n(sequence_of_row_ + batch.row_count, rows, batch.sequence_count);
    next_page = std::ranges::copy(step.pages, next_page).out;
    ++batch.sequence_count;
    batch.row_count += rows;
    for (int32_t row = batch.row_count - step.logit_rows; row < batch.row_count; ++row) {
      logit_rows_[batch.logit_count++] = row;
    }
  }
  const auto* end = reinterpret_cast<std::byte*>(next_page);
  return {batch, static_cast<size_t>(end - static_cast<std::byte*>(block()))};
}

}  // namespace tandem
