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
  if (limits.index_dim % 16 != 0) {
    refuse(
        "the CUDA backend does not support index_head_dim {}, only multiples of 16; pass --device "
        "cpu",
        limits.index_dim);
  }
}

void Mla::prepare(const OpLimits& limits, std::byte* workspace, bool fast) {
  workspace_ = workspace;
  Arena arena(workspace);
  index_ = index_workspace_in(arena, limits, sms_.count);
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

void Mla::attend_sparse(bool fast, const Batch& batch, const IndexQueries& index,
                        const Indexer& indexer, TensorView absorbed, TensorView queries,
                        const KvCache& cache, float scale, TensorView out) {
  for (int64_t first = 0; !out.empty() && first < out.rows; first += index_->rows) {
    const Range rows{first, std::min(first + index_->rows, out.rows)};
    check(choose_tokens(queue_.stream(), batch, rows, index.heads, index.weights, indexer, *index_,
                        sms_.count),
          "run the indexer");
    const Batch chosen{.row_count = static_cast<int32_t>(rows.size()),
                       .sequence_count = static_cast<int32_t>(rows.size()),
                       .sequence_of_row = index_->sequence_of_row,
                       .sequences = index_->sequences,
                       .pages = index_->tokens,
                       .lists_tokens = true};
    attend(fast, chosen, absorbed.slice_rows(rows), queries.slice_rows(rows), cache, scale,
           out.slice_rows(rows));
  }
}

}  // namespace tandem::cuda
