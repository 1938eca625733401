#pragma once

#include "backend/backend.hpp"
#include "backend/cpu/workers.hpp"

namespace tandem {

/// Backend::delta_rule, token by token. That costs a few percent of the layer's GEMMs, and gives
/// the same bits however a sequence is cut into steps.
struct DeltaRule {
  const Batch& batch;
  TensorView qkvz;
  TensorView ba;
  const DeltaWeights& weights;
  const RecurrentCache& cache;
  TensorView convolved;
  TensorView out;

  void run(Workers& workers) const;
};

}  // namespace tandem
