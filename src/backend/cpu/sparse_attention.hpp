#pragma once

#include "backend/backend.hpp"
#include "backend/cpu/paged_attention.hpp"
#include "core/arena.hpp"

namespace tandem {

/// Backend::attend_sparse, a few rows at a time.
class SparseAttention {
 public:
  SparseAttention() = default;
  SparseAttention(const OpLimits& limits, Arena& arena);

  /// `dense` is the same attention with no indexer, which serves rows that see no more than it
  /// would choose.
  void run(Workers& workers, const PagedAttention& dense, const IndexQueries& index,
           const Indexer& indexer) const;

 private:
  static constexpr int64_t kRows = 16;

  void choose(Workers& workers, const PagedAttention& dense, const IndexQueries& index,
              const Indexer& indexer, Range rows) const;
  void attend(Workers& workers, const PagedAttention& dense, int32_t top, Range rows) const;

  // For each of kRows.
  TensorView scores_;
  TensorView order_;   // of int32_t positions
  TensorView chosen_;  // pages of the chosen tokens' latents
};

}  // namespace tandem
