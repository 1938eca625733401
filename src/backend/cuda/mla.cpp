#include "backend/cuda/mla.hpp"

#include "backend/cuda/cuda_error.hpp"
#include "core/error.hpp"
#include "kernels/cuda/mla.hpp"

namespace tandem::cuda {

void Mla::require_support(const OpLimits& limits) {
  if (limits.latent_dim == 0) return;
  const int64_t rotary_dim = limits.head_dim - limits.latent_dim;
  if (!has_mla_kernels(limits.latent_dim, rotary_dim)) {
    refuse(
        "the CUDA backend does not support kv_lora_rank {} with qk_rope_head_dim {}, only 64, 128 "
        "or 512 with 32 or 64; pass --device cpu",
        limits.latent_dim, rotary_dim);
  }
}

void Mla::prepare(void* workspace, bool fast) {
  workspace_ = workspace;
  if (fast) {
    check(prepare_fast_mla(), "set up MLA", "set TANDEM_CUDA_KERNELS=plain");
  }
}

void Mla::attend(bool fast, const Batch& batch, TensorView absorbed, TensorView queries,
                 const KvCache& cache, float scale, TensorView out) {
  cudaStream_t stream = queue_.stream();
  check(fast && fast_mla_serves(absorbed, queries, cache, out)
            ? fast_attend_absorbed(stream, batch, absorbed, queries, cache, scale, out, workspace_,
                                   sms_)
            : attend_absorbed(stream, batch, absorbed, queries, cache, scale, out),
        "run attend_absorbed");
}

}  // namespace tandem::cuda
