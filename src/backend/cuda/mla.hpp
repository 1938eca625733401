#pragma once

#include <optional>

#include "backend/cuda/queue.hpp"
#include "backend/cuda/reserved_bytes.hpp"
#include "kernels/cuda/multiprocessors.hpp"

namespace tandem::cuda {

/// MLA's choice of kernel, and what the fast one needs.
class Mla {
 public:
  Mla(Queue& queue, Multiprocessors sms) : queue_(queue), sms_(sms) {}

  /// Refuses a latent cache whose sizes have no kernel.
  static void require_support(const OpLimits& limits);
  /// Precedes `attend`. Other ops may use the workspace between its calls.
  void prepare(const OpLimits& limits, std::byte* workspace, bool fast);

  /// Backend::attend_absorbed, on tensor cores if `fast` and the views allow it.
  void attend(bool fast, const Batch& batch, TensorView absorbed, TensorView queries,
              const KvCache& cache, float scale, TensorView out);
  /// Backend::attend_sparse, likewise.
  void attend_sparse(bool fast, const Batch& batch, const IndexQueries& index,
                     const Indexer& indexer, TensorView absorbed, TensorView queries,
                     const KvCache& cache, float scale, TensorView out);

 private:
  Queue& queue_;
  Multiprocessors sms_;
  void* workspace_ = nullptr;
  std::optional<IndexWorkspace> index_;
};

}  // namespace tandem::cuda
