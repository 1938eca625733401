#pragma once

#include <optional>

#include "backend/cuda/expanded_mla.hpp"
#include "backend/cuda/queue.hpp"
#include "backend/cuda/reserved_bytes.hpp"
#include "kernels/cuda/multiprocessors.hpp"

namespace tandem::cuda {

/// MLA's choice of kernel, and what the fast one needs.
class Mla {
 public:
  /// It follows later changes to `fast`.
  Mla(Queue& queue, Matmul& matmul, Multiprocessors sms, const FastKernels& fast)
      : queue_(queue), matmul_(matmul), sms_(sms), fast_(fast) {}

  /// Refuses a latent cache whose sizes have no kernel.
  static void require_support(const OpLimits& limits);
  /// Precedes any op. Other ops may use the workspace between its calls.
  void prepare(const OpLimits& limits, DType activation, std::byte* workspace);

  // The ops of Backend.
  void attend_absorbed(const Batch& batch, TensorView absorbed, TensorView queries,
                       const KvCache& cache, float scale, TensorView out);
  /// With a `store`, Backend::store_and_attend_mla.
  void attend(const LatentStore* store, const Batch& batch, TensorView queries,
              const MlaWeights& weights, const KvCache& cache, float scale, TensorView scratch,
              TensorView out);
  void attend_sparse(const Batch& batch, const IndexQueries& index, const Indexer& indexer,
                     TensorView absorbed, TensorView queries, const KvCache& cache, float scale,
                     TensorView out);

 private:
  Queue& queue_;
  Matmul& matmul_;
  Multiprocessors sms_;
  const FastKernels& fast_;
  void* workspace_ = nullptr;
  std::optional<IndexWorkspace> index_;
  std::optional<ExpandedMla> expanded_;
};

}  // namespace tandem::cuda
