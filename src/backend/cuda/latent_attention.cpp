#include "backend/cuda/latent_attention.hpp"

#include <algorithm>

#include "backend/cuda/cuda_error.hpp"
#include "backend/cuda/self_check.hpp"
#include "base/error.hpp"
#include "kernels/cuda/latent.hpp"

namespace tandem::cuda {

size_t LatentAttention::workspace_bytes(const OpLimits& limits) const {
  if (limits.latent_dim == 0) return 0;
  return fast_latent_workspace_bytes(std::max(limits.rows, kSelfCheckRows),
                                     std::max(limits.query_heads, kSelfCheckHeads),
                                     limits.latent_dim, sm_count_);
}

void LatentAttention::require_support(const OpLimits& limits) {
  if (limits.latent_dim == 0) return;
  const int64_t rotary_dim = limits.head_dim - limits.latent_dim;
  if (!has_latent_kernels(limits.latent_dim, rotary_dim)) {
    refuse(
        "the CUDA backend does not support kv_lora_rank {} with qk_rope_head_dim {}, only 64, 128 "
        "or 512 with 32 or 64; pass --device cpu",
        limits.latent_dim, rotary_dim);
  }
}

void LatentAttention::prepare(void* workspace, bool fast) {
  workspace_ = workspace;
  if (fast) {
    check(prepare_fast_latent(), "set up latent attention", "set TANDEM_CUDA_KERNELS=plain");
  }
}

void LatentAttention::attend(bool fast, const Batch& batch, TensorView absorbed, TensorView queries,
                             const KvCache& cache, float scale, TensorView out) {
  cudaStream_t stream = queue_.stream();
  check(fast && fast_latent_serves(absorbed, queries, cache, out)
            ? fast_attend_absorbed(stream, batch, absorbed, queries, cache, scale, out, workspace_,
                                   sm_count_)
            : attend_absorbed(stream, batch, absorbed, queries, cache, scale, out),
        "run attend_absorbed");
}

}  // namespace tandem::cuda
