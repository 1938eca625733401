#pragma once

#include "backend/backend.hpp"
#include "kernels/cuda/workspaces.hpp"
#include "util/strings.hpp"

namespace tandem::cuda {

/// The most that the start-up check gives to attention, and that its GEMMs need.
inline constexpr int64_t kSelfCheckRows = 20;
inline constexpr int64_t kSelfCheckHeads = 4;
inline constexpr size_t kSelfCheckWorkspaceBytes = size_t{256} << 10;

/// Dequantised weights and experts' results come in slabs of this size, each enough to fill a card.
inline constexpr size_t kSlabBytes = 64 * kMiB;
inline constexpr size_t kDequantizedValueBytes = 2;

/// It follows attention's own, as the two are used together.
inline IndexWorkspace index_workspace_in(Arena& arena, const OpLimits& limits, int sm_count) {
  const int64_t rows = std::max(limits.rows, kSelfCheckRows);
  arena.take<std::byte>(fast_mla_workspace_bytes(rows, limits.latent_dim, sm_count));
  return {arena, limits.rows, limits.index_context, limits.index_top, kSlabBytes};
}

inline bool may_expand_mla(const OpLimits& limits) {
  using Sizes = ExpandedMlaWorkspace;
  return limits.latent_dim == Sizes::kLatent &&
         limits.head_dim == Sizes::kLatent + Sizes::kRotary && limits.plain_dim == Sizes::kHead &&
         limits.value_dim == Sizes::kHead && limits.rows >= Sizes::kFewestRows &&
         limits.query_heads > 0 && limits.index_top == 0;
}

/// The workspace that the CUDA backend's ops use in turn. Any build can ask.
inline size_t reserved_bytes(const OpLimits& limits, int sm_count) {
  const int64_t rows = std::max(limits.rows, kSelfCheckRows);
  Arena mla;
  index_workspace_in(mla, limits, sm_count);
  Arena expanded;
  if (may_expand_mla(limits)) {
    const ExpandedMlaWorkspace unplaced(expanded, DType::kBFloat16, limits.rows,
                                        limits.query_heads);
  }
  return std::max(
      {kSelfCheckWorkspaceBytes, propose_workspace_bytes(limits.rows),
       std::min(limits.quantized_values * kDequantizedValueBytes, kSlabBytes),
       experts_workspace_bytes(limits.rows * limits.chosen_experts, limits.experts,
                               limits.expert_width, limits.hidden, kSlabBytes),
       fast_attention_workspace_bytes(rows, limits.latent_dim > 0 ? 0 : limits.head_dim, sm_count),
       mla.used(), expanded.used()});
}

}  // namespace tandem::cuda
