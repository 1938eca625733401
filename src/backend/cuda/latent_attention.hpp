#pragma once

#include "backend/cuda/queue.hpp"

namespace tandem::cuda {

/// Latent attention's choice of kernel, and what the fast one needs.
class LatentAttention {
 public:
  LatentAttention(Queue& queue, int sm_count) : queue_(queue), sm_count_(sm_count) {}

  /// Refuses a latent cache whose sizes have no kernel.
  static void require_support(const OpLimits& limits);
  /// Zero for a model without a latent cache.
  size_t workspace_bytes(const OpLimits& limits) const;
  /// Precedes `attend`. Other ops may use the workspace between its calls.
  void prepare(void* workspace, bool fast);

  /// Backend::attend_absorbed, on tensor cores if `fast` and the views allow it.
  void attend(bool fast, const Batch& batch, TensorView absorbed, TensorView queries,
              const KvCache& cache, float scale, TensorView out);

 private:
  Queue& queue_;
  int sm_count_;
  void* workspace_ = nullptr;
};

}  // namespace tandem::cuda
