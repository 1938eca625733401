#include "worker/batch_arrays.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/arena.hpp"

namespace tandem {
namespace {

constexpr int64_t kBiasWords = sizeof(RankedToken) / sizeof(int32_t);
/// Two micro-batches, and a drafter's passes.
constexpr int kStagedPlaces = 2 + kMaxDraftTokens;

/// Pages, biases and skipped tokens share one array.
size_t list_capacity(const SchedulerLimits& limits) {
  const int64_t bias_words = (kMaxLogitBiases + kMaxStopTokens + 1) * kBiasWords;
  return limits.dp_groups * sizeof(int32_t) *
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
    sources = arena.take<int32_t>(counts.role == BatchRole::kMtp ? counts.row_count : 0);
    dp_sequences = arena.take<BatchSequence>(dp_group.sequence_count);
    dp_sequence_of_row = arena.take<int32_t>(dp_group.row_count);
    arena.take<std::byte>(0);
    bytes = arena.used();
  }

  BatchSequence* sequences;
  int32_t* tokens;
  int32_t* sequence_of_row;
  int32_t* logit_rows;
  int32_t* targets;
  int32_t* sources;
  BatchSequence* dp_sequences;
  int32_t* dp_sequence_of_row;
  size_t bytes;
};

size_t largest_arrays(const SchedulerLimits& limits) {
  const int32_t rows = max_rows(limits);
  return Arrays(nullptr,
                {.row_count = rows,
                 .sequence_count = rows,
                 .logit_count = rows,
                 .role = BatchRole::kMtp},
                {.row_count = limits.step_tokens, .sequence_count = limits.step_tokens})
      .bytes;
}

using Lineup = std::vector<const BatchEntry*>;

Batch count(std::span<const BatchEntry* const> lineup) {
  Batch batch{.sequence_count = static_cast<int32_t>(lineup.size())};
  for (const BatchEntry* entry : lineup) {
    batch.row_count += static_cast<int32_t>(entry->tokens.size());
    batch.logit_count += static_cast<int32_t>(entry->targets.size());
  }
  return batch;
}

/// Pads the entries from `first` on to as many sequences as rows, so that the batch's counts, and
/// with them a graph's launches, do not depend on which sequences have drafts.
void pad(Lineup& lineup, size_t first, Bucket bucket) {
  static const BatchEntry kSampledRow{
      .sequence = {.slot = -1}, .tokens = {0}, .targets = {kSampled}};
  static const BatchEntry kRow{.sequence = {.slot = -1}, .tokens = {0}};
  static const BatchEntry kNoRow{.sequence = {.slot = -1}};
  const Batch real = count(std::span(lineup).subspan(first));
  const int32_t sampled = bucket.logit_rows - real.logit_count;
  lineup.insert(lineup.end(), sampled, &kSampledRow);
  lineup.insert(lineup.end(), bucket.rows - real.row_count - sampled, &kRow);
  lineup.resize(first + bucket.rows, &kNoRow);
}

void fill(const Lineup& lineup, BatchRole role, const Arrays& arrays, PlacedBatch& placed) {
  int32_t row = 0;
  int32_t logit_row = 0;
  for (int32_t index = 0; index < std::ssize(lineup); ++index) {
    const BatchEntry& entry = *lineup[index];
    BatchSequence& sequence = arrays.sequences[index] = entry.sequence;
    sequence.first_row = row;
    sequence.rows = static_cast<int32_t>(entry.tokens.size());
    if (!sequence.is_padding()) {
      placed.first_rows.push_back(row);
      placed.first_logit_rows.push_back(logit_row);
    }
    std::ranges::copy(entry.tokens, arrays.tokens + row);
    std::fill_n(arrays.sequence_of_row + row, sequence.rows, index);
    if (role == BatchRole::kMtp) {
      std::iota(arrays.sources + row, arrays.sources + row + sequence.rows, entry.first_source);
    }
    row += sequence.rows;
    const auto logits = static_cast<int32_t>(entry.targets.size());
    std::iota(arrays.logit_rows + logit_row, arrays.logit_rows + logit_row + logits,
              row - logits - entry.rows_after_logits);
    std::ranges::copy(entry.targets, arrays.targets + logit_row);
    logit_row += logits;
  }
}

/// Copies the `own` sequences, with their rows counted from the first of them.
DpBatch fill_dp_batch(const Lineup& lineup, Range own, const Batch& whole, const Arrays& host,
                      const Arrays& device) {
  const int32_t first_row = count(std::span(lineup).first(own.begin)).row_count;
  Batch dp_group = whole;
  dp_group.row_count = dp_group.logit_count = 0;
  dp_group.sequence_count = static_cast<int32_t>(own.size());
  for (int32_t index = 0; index < dp_group.sequence_count; ++index) {
    BatchSequence& sequence = host.dp_sequences[index] = host.sequences[own.begin + index];
    sequence.first_row -= first_row;
    std::fill_n(host.dp_sequence_of_row + sequence.first_row, sequence.rows, index);
    dp_group.row_count += sequence.rows;
  }
  dp_group.tokens += first_row;
  dp_group.sequences = device.dp_sequences;
  dp_group.host_sequences = host.dp_sequences;
  dp_group.sequence_of_row = device.dp_sequence_of_row;
  return {{first_row, first_row + dp_group.row_count}, dp_group};
}

}  // namespace

size_t BatchWriter::device_bytes(const SchedulerLimits& limits) {
  return (kPlaces + 1) * largest_arrays(limits) + list_capacity(limits);
}

size_t BatchWriter::staging_bytes(const SchedulerLimits& limits) {
  return (kStagedPlaces + 1) * largest_arrays(limits) + list_capacity(limits);
}

BatchWriter::BatchWriter(Backend& backend, const SchedulerLimits& limits, int32_t dp_group,
                         std::byte* staging, std::byte* device)
    : backend_(&backend),
      dp_groups_(limits.dp_groups),
      dp_group_(dp_group),
      place_bytes_(largest_arrays(limits)),
      next_staging_(staging),
      staged_lists_(staging + (kStagedPlaces + 1) * place_bytes_),
      device_(device),
      lists_(device + (kPlaces + 1) * place_bytes_) {}

int32_t BatchWriter::read(const StepPlan& plan, const PageTables& pages,
                          std::vector<BatchEntry>& entries) {
  // Returns the list's index, counted in its own elements.
  const auto append = [&]<typename T>(const std::vector<T>& list) {
    if (list.empty()) return 0;
    const int64_t index = ceil_div(list_bytes_, sizeof(T));
    std::memcpy(staged_lists_ + index * sizeof(T), list.data(), list.size() * sizeof(T));
    list_bytes_ = (index + list.size()) * sizeof(T);
    return static_cast<int32_t>(index);
  };
  int32_t masks = 0;
  for (const SequenceStep& step : plan.sequences) {
    entries.push_back({{.slot = step.slot,
                        .start = step.start,
                        .prompt_tokens = step.prompt_tokens,
                        .first_page = append(pages[step.slot]),
                        .sampling = step.sampling,
                        .first_bias = append(step.biases),
                        .bias_count = static_cast<int32_t>(step.biases.size()),
                        .first_skipped = append(step.skipped),
                        .skipped_count = static_cast<int32_t>(step.skipped.size()),
                        .drafts = step.drafts,
                        .anchor = step.anchor,
                        .state = step.state},
                       step.dp_group,
                       step.tokens,
                       step.targets});
    for (auto& targets = entries.back().targets; std::ssize(targets) < step.logit_rows;) {
      targets.push_back(step.masked ? kFirstMask - masks++ : kSampled);
    }
  }
  return masks;
}

std::pair<PlacedBatch, size_t> BatchWriter::write(std::span<const BatchEntry> entries,
                                                  Bucket bucket, BatchRole role,
                                                  std::byte* host_end,
                                                  std::byte* device_end) const {
  const Range dp_groups =
      role == BatchRole::kDraftModel ? Range{dp_group_, dp_group_ + 1} : Range{0, dp_groups_};
  Lineup lineup;
  Range own;
  std::vector<Range> dp_rows;
  auto next = entries.begin();
  for (int64_t dp_group = dp_groups.begin; dp_group < dp_groups.end; ++dp_group) {
    const int64_t first = std::ssize(lineup);
    while (next != entries.end() && next->dp_group == dp_group) lineup.push_back(&*next++);
    if (bucket.rows > 0) pad(lineup, first, bucket);
    if (dp_group == dp_group_) own = {first, std::ssize(lineup)};
    const int64_t first_row = dp_rows.empty() ? 0 : dp_rows.back().end;
    dp_rows.push_back({first_row, first_row + count(std::span(lineup).subspan(first)).row_count});
  }

  PlacedBatch placed{.batch = count(lineup), .dp_rows = std::move(dp_rows)};
  Batch& batch = placed.batch;
  batch.role = role;
  const bool whole = own.size() == batch.sequence_count;
  const Batch dp_counts = whole ? Batch{} : count(std::span(lineup).subspan(own.begin, own.size()));
  const size_t bytes = Arrays(nullptr, batch, dp_counts).bytes;
  const Arrays host(host_end - bytes, batch, dp_counts);
  const Arrays device(device_end - bytes, batch, dp_counts);
  fill(lineup, role, host, placed);
  batch.tokens = device.tokens;
  batch.sequence_of_row = device.sequence_of_row;
  batch.logit_rows = device.logit_rows;
  batch.targets = device.targets;
  batch.sequences = device.sequences;
  batch.host_sequences = host.sequences;
  batch.pages = batch.skipped = reinterpret_cast<const int32_t*>(lists_);
  batch.biases = reinterpret_cast<const RankedToken*>(lists_);
  placed.sources = device.sources;
  placed.dp_group = whole ? DpBatch{{0, batch.row_count}, batch}
                          : fill_dp_batch(lineup, own, batch, host, device);
  return {std::move(placed), bytes};
}

PlacedBatch BatchWriter::upload(std::span<const BatchEntry> entries, Bucket bucket) {
  auto [placed, bytes] = write(entries, bucket, BatchRole::kTarget, staged_lists_, lists_);
  backend_->upload(lists_ - bytes, staged_lists_ - bytes, bytes + list_bytes_);
  return std::move(placed);
}

PlacedBatch BatchWriter::upload_derived(std::span<const BatchEntry> entries, Bucket bucket,
                                        BatchRole role, int place) {
  next_staging_ += place_bytes_;
  std::byte* end = device_ + (place + 1) * place_bytes_;
  auto [placed, bytes] = write(entries, bucket, role, next_staging_, end);
  backend_->upload(end - bytes, next_staging_ - bytes, bytes);
  return std::move(placed);
}

}  // namespace tandem
