#pragma once

#include "backend/cuda/queue.hpp"

namespace tandem::cuda {

/// Latent attention's choice of kernel, and the scratch memory of the fast one.
class LatentAttention {
 public:
  LatentAttention(Queue& queue, int sm_count) : queue_(queue), sm_count_(sm_count) {}

  /// As in Backend. A model without a latent cache costs nothing.
  size_t reserved_bytes(const OpLimits& limits) const;
  void reserve(const OpLimits& limits, bool fast);

  /// Backend::attend_absorbed, on tensor cores if `fast` and the views allow it.
  void attend(bool fast, const Batch& batch, TensorView absorbed, TensorView queries,
              const KvCache& cache, float scale, TensorView out);

 private:
  Queue& queue_;
  int sm_count_;
  Buffer workspace_;
};

}  // namespace tandem::cuda
