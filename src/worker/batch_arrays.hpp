#pragma once

// A step's batches, from the plan to device memory. Their arrays are only as long as the step
// needs, so that each batch takes one small copy.

#include <algorithm>
#include <cstddef>
#include <span>

#include "backend/backend.hpp"
#include "scheduler/step.hpp"

namespace tandem {

/// One sequence of a batch that is still on the host.
struct BatchEntry {
  BatchSequence sequence;  // but for `first_row` and `rows`
  int32_t dp_group = 0;
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;  // for each logit row, which are its last rows
  /// For an MTP layer: the first of the rows of hidden states that its own follow.
  int32_t first_source = 0;
  /// Its logit rows come so many rows earlier, until they are moved: see Anchor::kVerified.
  int32_t rows_after_logits = 0;
};

/// What each DP group is padded to. With no rows there is no padding.
struct Bucket {
  int32_t rows = 0;
  int32_t logit_rows = 0;

  auto operator<=>(const Bucket&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// A batch on its way to the device.
struct PlacedBatch {
  Batch batch;
  DpBatch dp_group;
  std::vector<Range> dp_rows;  // of each DP group in it
  const int32_t* sources;      // [rows], for an MTP layer
  // By entry.
  std::vector<int32_t> first_rows;
  std::vector<int32_t> first_logit_rows;
};

/// By slot. Plans carry only what changes.
using PageTables = std::vector<std::vector<int32_t>>;

/// Copies one step's batches to the device. All of them share the first one's pages and biases.
class BatchWriter {
 public:
  /// The derived batches that the device holds at once.
  static constexpr int kPlaces = 2;

  /// The sizes of blocks that hold any step.
  static size_t device_bytes(const SchedulerLimits& limits);
  static size_t staging_bytes(const SchedulerLimits& limits);

  BatchWriter(Backend& backend, const SchedulerLimits& limits, int32_t dp_group, std::byte* staging,
              std::byte* device);

  /// An entry for each of the plan's sequences. Returns the number of masks that they wait for.
  int32_t read(const StepPlan& plan, const PageTables& pages, std::vector<BatchEntry>& entries);
  /// Follows `read`.
  PlacedBatch upload(std::span<const BatchEntry> entries, Bucket bucket);
  /// For a micro-batch or a drafter's pass. It replaces the last one in that `place`. A draft
  /// model's has only this rank's DP group.
  PlacedBatch upload_derived(std::span<const BatchEntry> entries, Bucket bucket, BatchRole role,
                             int place);

 private:
  /// Lays the arrays out to end at `host_end`, and describes them as ending at `device_end`.
  /// Returns their size too.
  std::pair<PlacedBatch, size_t> write(std::span<const BatchEntry> entries, Bucket bucket,
                                       BatchRole role, std::byte* host_end,
                                       std::byte* device_end) const;

  Backend* backend_;
  int32_t dp_groups_;
  int32_t dp_group_;
  size_t place_bytes_;
  // Both blocks hold places for derived batches, the step's own place, and then the lists. So that
  // the lists never move, a batch's arrays lie at the end of its place.
  std::byte* next_staging_;
  std::byte* staged_lists_;
  std::byte* device_;
  std::byte* lists_;
  size_t list_bytes_ = 0;
};

/// The most rows in a step, sequences, and logit rows at a time, in all DP groups together.
inline int32_t max_rows(const SchedulerLimits& limits) { return limits.step_tokens; }
inline int32_t max_slots(const SchedulerLimits& limits) {
  return limits.dp_groups * limits.sequences;
}
inline int32_t max_logit_rows(const SchedulerLimits& limits) {
  // Drafts fill no more than that before they lose, and further rows go in chunks.
  const int32_t drafted = std::min(limits.sequences * (1 + limits.drafts.most), 256);
  return std::min(limits.dp_groups * std::max(limits.sequences, drafted), limits.step_tokens);
}
inline int32_t max_masks(const SchedulerLimits& limits) {
  return std::min(max_slots(limits) * (1 + limits.drafts.most), limits.step_tokens);
}

}  // namespace tandem
