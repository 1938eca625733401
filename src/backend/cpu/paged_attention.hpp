#pragma once

#include "backend/backend.hpp"
#include "backend/cpu/workers.hpp"

namespace tandem {

/// Causal attention of some rows of a batch, straight from the cache's pages. The views hold all
/// the batch's rows.
struct PagedAttention {
  const Batch& batch;
  TensorView queries;
  TensorView absorbed;  // over a latent cache only, as in Backend::attend_absorbed
  HeadGroups groups;
  const KvCache& cache;
  float scale;
  TensorView out;

  void run(Workers& workers, Range rows) const;
  cpu::Query query_at(int64_t row, int64_t head, int32_t visible) const;
};

}  // namespace tandem
