#pragma once

// The sizes of the kernels' workspaces. They need no CUDA header, so that any build can plan for
// GPUs.

#include <algorithm>

#include "core/arena.hpp"
#include "kernels/common/op_arguments.hpp"
#include "kernels/cuda/multiprocessors.hpp"

namespace tandem::cuda {

/// With this many blocks in the sampler, more rows get fewer slices.
inline constexpr int64_t kEnoughSlices = 1024;

inline size_t propose_workspace_bytes(int64_t max_rows) {
  return std::max(max_rows, kEnoughSlices) * sizeof(Proposal);
}

/// Of attention's PartialRow, and of its Splits.
constexpr size_t partial_row_bytes(int64_t value_dim) { return (value_dim + 4) * sizeof(float); }
inline constexpr size_t kSplitsBytes = 8;
/// The warps that share a latent's columns.
inline constexpr int kMlaWarps = 4;

/// The extra splits are fewer than the blocks aimed at, and each is given two partial results for
/// its 16 queries.
inline size_t partials_bytes(size_t row_bytes, int sm_count) {
  return row_bytes * 16 * 2 * kBlocksPerSm * sm_count;
}

// Both for any step of up to `max_rows` rows.

inline size_t fast_attention_workspace_bytes(int64_t max_rows, int64_t head_dim, int sm_count) {
  return partials_bytes(partial_row_bytes(head_dim <= 64   ? 64
                                          : head_dim < 256 ? 128
                                                           : 256),
                        sm_count) +
         max_rows * kSplitsBytes;
}

inline size_t fast_mla_workspace_bytes(int64_t max_rows, int64_t latent_dim, int sm_count) {
  return partials_bytes(kMlaWarps * partial_row_bytes(latent_dim / kMlaWarps), sm_count) +
         max_rows * kSplitsBytes;
}

/// The indexer takes as many rows at a time as have `slab_bytes` of scores.
struct IndexWorkspace {
  IndexWorkspace(Arena& arena, int64_t max_rows, int64_t context, int64_t top, size_t slab_bytes)
      : context(context),
        rows(top == 0 ? 0 : std::min(ceil_div(slab_bytes / sizeof(float), context), max_rows)),
        scores(arena.take<float>(rows * context)),
        tokens(arena.take<int32_t>(rows * top)),
        sequences(arena.take<BatchSequence>(rows)),
        sequence_of_row(arena.take<int32_t>(rows)) {}

  int64_t context;
  int64_t rows;
  float* scores;
  int32_t* tokens;  // as in Batch::lists_tokens
  BatchSequence* sequences;
  int32_t* sequence_of_row;
};

/// For MLA in the expanded form, which has kernels at the sizes of every published model.
struct ExpandedMlaWorkspace {
  static constexpr int kLatent = 512;
  static constexpr int kRotary = 64;
  static constexpr int kHead = 128;  // a key's plain part, and a value
  /// A head spends 2 * kHead + kRotary multiplications on a pair of tokens, and not 2 * kLatent +
  /// kRotary, but 2 * kHead * kLatent on expanding each token. From here on that takes fewer.
  static constexpr int kFewestRows = ceil_div(2 * kHead * kLatent, 2 * kLatent - 2 * kHead);
  /// That it has room for with a whole window and a whole step. With less, more heads fit.
  static constexpr int64_t kHeadsAtOnce = 16;

  ExpandedMlaWorkspace(Arena& arena, DType type, int64_t max_rows, int64_t heads)
      : weights(arena.take(type, heads * 2 * kHead, kLatent)),
        latents(arena.take(type, std::min<int64_t>(4 * max_rows, 8192), kLatent + kRotary)),
        expanded(arena.take(type, latents.rows * std::min(heads, kHeadsAtOnce), 2 * kHead)),
        partial_rows(max_rows * kHeadsAtOnce),
        partials(arena.take<std::byte>(partial_rows * partial_row_bytes(kHead))) {}

  TensorView weights;   // each head's keys' rows, and then its values'
  TensorView latents;   // of a window of the context
  TensorView expanded;  // [the window's tokens × heads in hand, key and value]
  int64_t partial_rows;
  void* partials;
};

inline constexpr int kBandRows = 64;
/// The weight rows of a block.
inline constexpr int kGroupedTileRows = 128;

struct Band {
  int32_t weight;
  int32_t first;  // in Grouping::order
  int32_t rows;   // up to kBandRows; 0 in a spare band
};

struct ExpertWorkspace {
  ExpertWorkspace(std::byte* memory, DType type, int64_t slots, int64_t experts, int64_t width)
      // Each expert may leave one band short.
      : band_count(std::min(slots, slots / kBandRows + experts)) {
    Arena arena(memory);
    gated = arena.take(type, slots, width);
    order = arena.take<int32_t>(slots);
    bands = arena.take<Band>(band_count);
    results = arena.take<uint16_t>(0);
    bytes_before_results = arena.used();
  }

  int64_t band_count;
  TensorView gated;
  int32_t* order;
  Band* bands;
  uint16_t* results;  // activations, [slots, a slab of the hidden columns]
  size_t bytes_before_results;
};

/// The widest slab of results that `bytes` hold: all columns, or whole tiles.
inline int64_t widest_slab(size_t bytes, int64_t slots, int64_t hidden) {
  const auto cols = static_cast<int64_t>(bytes / sizeof(uint16_t) / slots);
  return cols >= hidden ? hidden : cols / kGroupedTileRows * kGroupedTileRows;
}

/// For either form of experts. At most `slab_bytes` of it hold their results, unless the narrowest
/// slab needs more.
inline size_t experts_workspace_bytes(int64_t slots, int64_t experts, int64_t width, int64_t hidden,
                                      size_t slab_bytes) {
  if (slots == 0 || experts == 0 || width == 0) return 0;
  const int64_t slab =
      std::max(widest_slab(slab_bytes, slots, hidden), std::min<int64_t>(hidden, kGroupedTileRows));
  return ExpertWorkspace(nullptr, DType::kBFloat16, slots, experts, width).bytes_before_results +
         slots * slab * sizeof(uint16_t);
}

}  // namespace tandem::cuda
