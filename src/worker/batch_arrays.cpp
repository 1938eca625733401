#include "worker/batch_arrays.hpp"

#include <algorithm>
#include <cstring>

#include "base/arena.hpp"

namespace tandem {
namespace {

constexpr int64_t kBiasWords = sizeof(RankedToken) / sizeof(int32_t);

size_t list_capacity(const SchedulerLimits& limits) {
  const int64_t bias_words = (kMaxLogitBiases + kMaxStopTokens + 1) * kBiasWords;
  return limits.sequences * (ceil_div(limits.context, kPageTokens) + bias_words) + limits.context;
}

struct Arrays {
  Arrays(std::byte* block, const Batch& counts) {
    Arena arena(block);
    sequences = arena.take<BatchSequence>(counts.sequence_count);
    tokens = arena.take<int32_t>(counts.row_count);
    sequence_of_row = arena.take<int32_t>(counts.row_count);
    logit_rows = arena.take<int32_t>(counts.logit_count);
    lists = arena.take<int32_t>(0);
    bytes_before_lists = arena.used();
  }

  BatchSequence* sequences;
  int32_t* tokens;
  int32_t* sequence_of_row;
  int32_t* logit_rows;
  /// Pages, biases and skipped tokens share this last array, so that their number moves no address.
  int32_t* lists;
  size_t bytes_before_lists;
};

Batch describe(const StepPlan& plan, int32_t padding, std::byte* device) {
  Batch batch{.row_count = padding, .sequence_count = padding, .logit_count = padding};
  for (const SequenceStep& step : plan.sequences) {
    batch.row_count += static_cast<int32_t>(step.tokens.size());
    ++batch.sequence_count;
    batch.logit_count += step.logit_rows;
  }
  const Arrays arrays(device, batch);
  batch.tokens = arrays.tokens;
  batch.sequence_of_row = arrays.sequence_of_row;
  batch.logit_rows = arrays.logit_rows;
  batch.sequences = arrays.sequences;
  batch.pages = batch.skipped = arrays.lists;
  batch.biases = reinterpret_cast<const RankedToken*>(arrays.lists);
  return batch;
}

}  // namespace

size_t batch_block_bytes(const SchedulerLimits& limits) {
  const Arrays largest(nullptr, {.row_count = limits.step_tokens,
                                 .sequence_count = limits.sequences,
                                 .logit_count = max_logit_rows(limits)});
  return largest.bytes_before_lists + list_capacity(limits) * sizeof(int32_t);
}

FilledBatch fill_batch(const StepPlan& plan, int32_t padding, std::byte* host, std::byte* device) {
  const Batch batch = describe(plan, padding, device);
  const Arrays arrays(host, batch);
  size_t list_bytes = 0;
  // Returns the list's index, counted in its own elements.
  const auto append = [&]<typename T>(const std::vector<T>& list) {
    if (list.empty()) return 0;
    const int64_t index = ceil_div(list_bytes, sizeof(T));
    std::memcpy(reinterpret_cast<T*>(arrays.lists) + index, list.data(), list.size() * sizeof(T));
    list_bytes = (index + list.size()) * sizeof(T);
    return static_cast<int32_t>(index);
  };
  const SequenceStep filler{.slot = -1, .logit_rows = 1, .tokens = {0}};
  int32_t first_row = 0;
  int32_t* logit_row = arrays.logit_rows;
  for (int32_t index = 0; index < batch.sequence_count; ++index) {
    const SequenceStep& step = index < std::ssize(plan.sequences) ? plan.sequences[index] : filler;
    const auto rows = static_cast<int32_t>(step.tokens.size());
    arrays.sequences[index] = {.slot = step.slot,
                               .first_row = first_row,
                               .rows = rows,
                               .start = step.start,
                               .prompt_tokens = step.prompt_tokens,
                               .first_page = append(step.pages),
                               .sampling = step.sampling,
                               .first_bias = append(step.biases),
                               .bias_count = static_cast<int32_t>(step.biases.size()),
                               .first_skipped = append(step.skipped),
                               .skipped_count = static_cast<int32_t>(step.skipped.size())};
    std::ranges::copy(step.tokens, arrays.tokens + first_row);
    std::fill_n(arrays.sequence_of_row + first_row, rows, index);
    first_row += rows;
    for (int32_t row = first_row - step.logit_rows; row < first_row; ++row) *logit_row++ = row;
  }
  return {batch, arrays.bytes_before_lists + list_bytes};
}

}  // namespace tandem
