#pragma once

#include <span>

#include "backend/cuda/matmul.hpp"
#include "kernels/cuda/workspaces.hpp"

namespace tandem::cuda {

/// MLA for long chunks of prompts: it multiplies the cached latents out into each head's keys and
/// values, a window of the context at a time, and attends to those.
class ExpandedMla {
 public:
  static constexpr int kFewestRows = ExpandedMlaWorkspace::kFewestRows;

  /// Other ops may use the workspace between its calls.
  ExpandedMla(Queue& queue, Matmul& matmul, Multiprocessors sms,
              const ExpandedMlaWorkspace& workspace)
      : queue_(queue), matmul_(matmul), sms_(sms), workspace_(workspace) {}

  /// The sequences that it takes: all that have kFewestRows, or none.
  static std::vector<BatchSequence> chosen_from(const Batch& batch, const MlaWeights& weights);

  /// Backend::attend_mla for their rows.
  void run(std::span<const BatchSequence> sequences, const Batch& batch, TensorView queries,
           const MlaWeights& weights, const KvCache& cache, float scale, TensorView out);

 private:
  Queue& queue_;
  Matmul& matmul_;
  Multiprocessors sms_;
  ExpandedMlaWorkspace workspace_;
};

}  // namespace tandem::cuda
