#include "backend/cuda/mla.hpp"

#include "backend/cuda/cuda_error.hpp"
#include "core/error.hpp"
#include "kernels/cuda/expanded_mla.hpp"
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

void Mla::prepare(const OpLimits& limits, DType activation, std::byte* workspace) {
  workspace_ = workspace;
  Arena arena(workspace);
  index_ = index_workspace_in(arena, limits, sms_.count);
  expanded_.reset();
  if (!fast_.attention) return;
  check(prepare_fast_mla(), "set up MLA", "set TANDEM_CUDA_KERNELS=plain");
  if (!may_expand_mla(limits)) return;
  check(prepare_expanded_mla(), "set up MLA", "set TANDEM_CUDA_KERNELS=plain");
  arena = Arena(workspace);
  expanded_.emplace(queue_, matmul_, sms_,
                    ExpandedMlaWorkspace(arena, activation, limits.rows, limits.query_heads));
}

void Mla::attend_absorbed(const Batch& batch, TensorView absorbed, TensorView queries,
                          const KvCache& cache, float scale, TensorView out) {
  cudaStream_t stream = queue_.stream();
  check(fast_.attention && fast_mla_serves(absorbed, queries, cache, out)
            ? fast_attend_absorbed(stream, batch, absorbed, queries, cache, scale, out, workspace_,
                                   sms_)
            : cuda::attend_absorbed(stream, batch, absorbed, queries, cache, scale, out),
        "run attend_absorbed");
}

void Mla::attend(const LatentStore* store, const Batch& batch, TensorView queries,
                 const MlaWeights& weights, const KvCache& cache, float scale, TensorView scratch,
                 TensorView out) {
  const TensorView absorbed = scratch.slice_cols({0, scratch.cols / 2});
  const TensorView mixed = scratch.slice_cols({scratch.cols / 2, scratch.cols});
  const bool fused =
      store != nullptr && matmul_.try_rotate_and_absorb(*store, weights.keys, absorbed);
  if (store != nullptr && !fused) {
    check(rotate_and_store_latent(queue_.stream(), *store), "run rotate_and_store_latent");
  }
  if (out.empty()) return;

  const bool expands =
      expanded_ && fast_.expanded && fast_.attention &&
      cache.head_dim == ExpandedMlaWorkspace::kLatent + ExpandedMlaWorkspace::kRotary &&
      fast_mla_serves(absorbed, queries, cache, mixed) &&
      fast_mla_serves(out, queries, cache, mixed);
  const std::vector<BatchSequence> long_chunks =
      expands ? ExpandedMla::chosen_from(batch, weights) : std::vector<BatchSequence>();
  if (long_chunks.empty()) {
    if (!fused) matmul_.per_head_linear(queries, weights.keys, absorbed);
    attend_absorbed(batch, absorbed, queries, cache, scale, mixed);
    return matmul_.per_head_linear(mixed, weights.values, out);
  }
  expanded_->run(long_chunks, batch, queries, weights, cache, scale, out);

  std::vector<Range> rest{{0, out.rows}};
  for (const BatchSequence& sequence : long_chunks) {
    rest.back().end = sequence.first_row;
    rest.push_back({sequence.first_row + sequence.rows, out.rows});
  }
  std::erase_if(rest, [](Range rows) { return rows.empty(); });
  if (rest.empty()) return;
  for (const Range rows : rest) {
    matmul_.per_head_linear(queries.slice_rows(rows), weights.keys, absorbed.slice_rows(rows));
  }
  check(fast_attend_absorbed(queue_.stream(), batch, absorbed, queries, cache, scale, mixed,
                             workspace_, sms_, ExpandedMla::kFewestRows - 1),
        "run attend_absorbed");
  for (const Range rows : rest) {
    matmul_.per_head_linear(mixed.slice_rows(rows), weights.values, out.slice_rows(rows));
  }
}

void Mla::attend_sparse(const Batch& batch, const IndexQueries& index, const Indexer& indexer,
                        TensorView absorbed, TensorView queries, const KvCache& cache, float scale,
                        TensorView out) {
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
    attend_absorbed(chosen, absorbed.slice_rows(rows), queries.slice_rows(rows), cache, scale,
                    out.slice_rows(rows));
  }
}

}  // namespace tandem::cuda
