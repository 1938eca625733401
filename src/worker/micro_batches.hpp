#pragma once

#include <array>

#include "worker/batch_arrays.hpp"

namespace tandem {

/// Cuts a batch of one DP group in two by rows, and uploads both. The second may attend to the
/// first. They take their tokens from `whole`, where those may still change.
inline std::array<PlacedBatch, 2> upload_micro_batches(BatchWriter& writer,
                                                       std::span<const BatchEntry> entries,
                                                       const Batch& whole) {
  const int32_t middle = whole.row_count / 2;
  const auto upload = [&](int place, Range rows) {
    std::vector<BatchEntry> parts;
    int64_t first = 0;
    for (const BatchEntry& entry : entries) {
      const Range own{std::max(first, rows.begin),
                      std::min(first + std::ssize(entry.tokens), rows.end)};
      if (!own.empty()) {
        parts.push_back({.sequence = entry.sequence, .tokens = std::vector<int32_t>(own.size())});
        BatchSequence& part = parts.back().sequence;
        part.start += static_cast<int32_t>(own.begin - first);
        const int64_t first_draft = first + std::ssize(entry.tokens) - part.drafts;
        part.drafts =
            static_cast<int32_t>(std::clamp<int64_t>(own.end - first_draft, 0, own.size()));
        if (own.begin > first) part.state.from = part.state.own;
      }
      first += std::ssize(entry.tokens);
    }
    PlacedBatch placed = writer.upload_derived(parts, {}, BatchRole::kTarget, place);
    placed.batch.tokens = placed.dp_group.batch.tokens = whole.tokens + rows.begin;
    return placed;
  };
  return {upload(0, {0, middle}), upload(1, {middle, whole.row_count})};
}

}  // namespace tandem
