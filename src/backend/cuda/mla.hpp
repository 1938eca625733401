#pragma once

#include "backend/cuda/queue.hpp"
#include "kernels/cuda/multiprocessors.hpp"

namespace tandem::cuda {

/// MLA's choice of kernel, and what the fast one needs.
class Mla {
 public:
  Mla(Queue& queue, Multiprocessors sms) : queue_(queue), sms_(sms) {}

  /// Refuses a latent cache whose sizes have no kernel.
  static void require_support(const OpLimits& limits);
  /// Precedes `attend`. Other ops may use the workspace between its calls.
  void prepare(void* workspace, bool fast);

  /// Backend::attend_absorbed, on tensor cores if `fast` and the views allow it.
  void attend(bool fast, const Batch& batch, TensorView absorbed, TensorView queries,
              const KvCache& cache, float scale, TensorView out);

 private:
  Queue& queue_;
  Multiprocessors sms_;
  void* workspace_ = nullptr;
};

}  // namespace tandem::cuda
