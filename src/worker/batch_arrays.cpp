#include "worker/batch_arrays.hpp"

#include <algorithm>
#include <cstring>

namespace tandem {
namespace {

constexpr int64_t kBiasWords = sizeof(RankedToken) / sizeof(int32_t);

size_t list_capacity(const SchedulerLimits& limits) {
  const int64_t bias_words = (kMaxLogitBiases + kMaxStopTokens + 1) * kBiasWords;
  return limits.sequences * (ceil_div(limits.context, kPageTokens) + bias_words) + limits.context;
}

}  // namespace

BatchArrays::BatchArrays(Arena& arena, const SchedulerLimits& limits)
    : sequences_(arena.take<BatchSequence>(limits.sequences)),
      tokens_(arena.take<int32_t>(limits.step_tokens)),
      sequence_of_row_(arena.take<int32_t>(limits.step_tokens)),
      logit_rows_(arena.take<int32_t>(max_logit_rows(limits))),
      lists_(arena.take<int32_t>(list_capacity(limits))) {}

BatchArrays::Filled BatchArrays::fill(const StepPlan& plan, const BatchArrays& device) const {
  Batch batch{.tokens = device.tokens_,
              .sequence_of_row = device.sequence_of_row_,
              .logit_rows = device.logit_rows_,
              .sequences = device.sequences_,
              .pages = device.lists_,
              .biases = reinterpret_cast<const RankedToken*>(device.lists_),
              .skipped = device.lists_};
  size_t list_bytes = 0;
  // Returns the list's index, counted in its own elements.
  const auto append = [&]<typename T>(const std::vector<T>& list) {
    if (list.empty()) return 0;
    const int64_t index = ceil_div(list_bytes, sizeof(T));
    std::memcpy(reinterpret_cast<T*>(lists_) + index, list.data(), list.size() * sizeof(T));
    list_bytes = (index + list.size()) * sizeof(T);
    return static_cast<int32_t>(index);
  };
  for (const SequenceStep& step : plan.sequences) {
    const auto rows = static_cast<int32_t>(step.tokens.size());
    sequences_[batch.sequence_count] = {.slot = step.slot,
                                        .first_row = batch.row_count,
                                        .rows = rows,
                                        .start = step.start,
                                        .prompt_tokens = step.prompt_tokens,
                                        .first_page = append(step.pages),
                                        .sampling = step.sampling,
                                        .first_bias = append(step.biases),
                                        .bias_count = static_cast<int32_t>(step.biases.size()),
                                        .first_skipped = append(step.skipped),
                                        .skipped_count = static_cast<int32_t>(step.skipped.size())};
    std::ranges::copy(step.tokens, tokens_ + batch.row_count);
    std::fill_n(sequence_of_row_ + batch.row_count, rows, batch.sequence_count);
    ++batch.sequence_count;
    batch.row_count += rows;
    for (int32_t row = batch.row_count - step.logit_rows; row < batch.row_count; ++row) {
      logit_rows_[batch.logit_count++] = row;
    }
  }
  const auto* end = reinterpret_cast<std::byte*>(lists_) + list_bytes;
  return {batch, static_cast<size_t>(end - static_cast<std::byte*>(block()))};
}

}  // namespace tandem
