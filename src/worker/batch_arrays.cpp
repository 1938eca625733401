#include "worker/batch_arrays.hpp"

#include <algorithm>
#include <cstring>

#include "core/arena.hpp"

namespace tandem {
namespace {

constexpr int64_t kBiasWords = sizeof(RankedToken) / sizeof(int32_t);

size_t list_capacity(const SchedulerLimits& limits) {
  const int64_t bias_words = (kMaxLogitBiases + kMaxStopTokens + 1) * kBiasWords;
  return limits.dp_groups *
         (limits.sequences * (ceil_div(limits.context, kPageTokens) + bias_words) + limits.context);
}

struct Arrays {
  /// `dp_group` counts nothing if it is the whole batch.
  Arrays(std::byte* block, const Batch& counts, const Batch& dp_group) {
    Arena arena(block);
    sequences = arena.take<BatchSequence>(counts.sequence_count);
    tokens = arena.take<int32_t>(counts.row_count);
    sequence_of_row = arena.take<int32_t>(counts.row_count);
    logit_rows = arena.take<int32_t>(size_t{2} * counts.logit_count);
    targets = block != nullptr ? logit_rows + counts.logit_count : nullptr;
    dp_sequences = arena.take<BatchSequence>(dp_group.sequence_count);
    dp_sequence_of_row = arena.take<int32_t>(dp_group.row_count);
    lists = arena.take<int32_t>(0);
    bytes_before_lists = arena.used();
  }

  BatchSequence* sequences;
  int32_t* tokens;
  int32_t* sequence_of_row;
  int32_t* logit_rows;
  int32_t* targets;
  BatchSequence* dp_sequences;
  int32_t* dp_sequence_of_row;
  /// Pages, biases and skipped tokens share this last array, so that their number moves no address.
  int32_t* lists;
  size_t bytes_before_lists;
};

const SequenceStep& or_padding(const SequenceStep* step) {
  static const SequenceStep kPadding{.slot = -1, .logit_rows = 1, .tokens = {0}};
  return step != nullptr ? *step : kPadding;
}

Batch count(const Lineup& lineup, Range sequences) {
  Batch batch{.sequence_count = static_cast<int32_t>(sequences.size())};
  for (int64_t index = sequences.begin; index < sequences.end; ++index) {
    const SequenceStep& step = or_padding(lineup.sequences[index]);
    batch.row_count += static_cast<int32_t>(step.tokens.size());
    batch.logit_count += step.logit_rows;
  }
  return batch;
}

void point_into(const Arrays& arrays, Batch& batch) {
  batch.tokens = arrays.tokens;
  batch.sequence_of_row = arrays.sequence_of_row;
  batch.logit_rows = arrays.logit_rows;
  batch.targets = arrays.targets;
  batch.sequences = arrays.sequences;
  batch.pages = batch.skipped = arrays.lists;
  batch.biases = reinterpret_cast<const RankedToken*>(arrays.lists);
}

/// Copies the `own` sequences, with their rows counted from the first of them.
DpBatch fill_dp_batch(const Lineup& lineup, const Arrays& host, const Arrays& device) {
  const int32_t first_row = count(lineup, {0, lineup.own.begin}).row_count;
  Batch dp_group = count(lineup, lineup.own);
  for (int32_t index = 0; index < dp_group.sequence_count; ++index) {
    BatchSequence& sequence = host.dp_sequences[index] = host.sequences[lineup.own.begin + index];
    sequence.first_row -= first_row;
    std::fill_n(host.dp_sequence_of_row + sequence.first_row, sequence.rows, index);
  }
  point_into(device, dp_group);
  dp_group.logit_count = 0;
  dp_group.tokens += first_row;
  dp_group.sequences = device.dp_sequences;
  dp_group.sequence_of_row = device.dp_sequence_of_row;
  return {{first_row, first_row + dp_group.row_count}, dp_group};
}

}  // namespace

Lineup line_up(const StepPlan& plan, int32_t dp_groups, int32_t own_dp_group, int32_t bucket) {
  Lineup lineup;
  auto next = plan.sequences.begin();
  for (int32_t dp_group = 0; dp_group < dp_groups; ++dp_group) {
    const int64_t begin = std::ssize(lineup.sequences);
    for (; next != plan.sequences.end() && next->dp_group == dp_group; ++next) {
      lineup.sequences.push_back(&*next);
    }
    lineup.sequences.resize(std::max(std::ssize(lineup.sequences), begin + bucket));
    if (dp_group == own_dp_group) lineup.own = {begin, std::ssize(lineup.sequences)};
  }
  return lineup;
}

size_t batch_block_bytes(const SchedulerLimits& limits) {
  const Arrays largest(nullptr,
                       {.row_count = max_rows(limits),
                        .sequence_count = max_slots(limits),
                        .logit_count = max_rows(limits)},
                       {.row_count = limits.step_tokens, .sequence_count = limits.sequences});
  return largest.bytes_before_lists + list_capacity(limits) * sizeof(int32_t);
}

FilledBatch fill_batch(const Lineup& lineup, const PageTables& pages, std::byte* host,
                       std::byte* device) {
  Batch batch = count(lineup, {0, std::ssize(lineup.sequences)});
  const bool one_dp_group = lineup.own.size() == batch.sequence_count;
  const Batch dp_counts = one_dp_group ? Batch{} : count(lineup, lineup.own);
  const Arrays arrays(host, batch, dp_counts);
  const Arrays placed(device, batch, dp_counts);
  point_into(placed, batch);
  size_t list_bytes = 0;
  // Returns the list's index, counted in its own elements.
  const auto append = [&]<typename T>(const std::vector<T>& list) {
    if (list.empty()) return 0;
    const int64_t index = ceil_div(list_bytes, sizeof(T));
    std::memcpy(reinterpret_cast<T*>(arrays.lists) + index, list.data(), list.size() * sizeof(T));
    list_bytes = (index + list.size()) * sizeof(T);
    return static_cast<int32_t>(index);
  };
  int32_t first_row = 0;
  int32_t logit_row = 0;
  int32_t masks = 0;
  for (int32_t index = 0; index < batch.sequence_count; ++index) {
    const SequenceStep& step = or_padding(lineup.sequences[index]);
    const auto rows = static_cast<int32_t>(step.tokens.size());
    arrays.sequences[index] = {.slot = step.slot,
                               .first_row = first_row,
                               .rows = rows,
                               .start = step.start,
                               .prompt_tokens = step.prompt_tokens,
                               .first_page = step.slot < 0 ? 0 : append(pages[step.slot]),
                               .sampling = step.sampling,
                               .first_bias = append(step.biases),
                               .bias_count = static_cast<int32_t>(step.biases.size()),
                               .first_skipped = append(step.skipped),
                               .skipped_count = static_cast<int32_t>(step.skipped.size())};
    std::ranges::copy(step.tokens, arrays.tokens + first_row);
    std::fill_n(arrays.sequence_of_row + first_row, rows, index);
    first_row += rows;
    for (int32_t own = 0; own < step.logit_rows; ++own, ++logit_row) {
      arrays.logit_rows[logit_row] = first_row - step.logit_rows + own;
      arrays.targets[logit_row] = own < std::ssize(step.targets) ? step.targets[own]
                                  : step.masked                  ? kFirstMask - masks++
                                                                 : kSampled;
    }
  }
  return {batch,
          one_dp_group ? DpBatch{{0, first_row}, batch} : fill_dp_batch(lineup, arrays, placed),
          arrays.bytes_before_lists + list_bytes, masks};
}

}  // namespace tandem
