#pragma once

#include <cstdint>
#include <span>
#include "core/range.hpp"
#include "parallel/layout.hpp"

namespace tandem {

/// What a tensor's dimension counts. That gives both its size and a shard's part of it.
enum class Axis {
  // Whole on every rank.
  kHidden,
  kHeadDim,
  kLatent,
  kQueryRank,
  kRouter,  // a value for each expert
  kScalar,
  kIndexHeads,
  kIndexQueries,
  kIndexDim,
  kDeltaValueDim,
  // By head.
  kQueries,
  kKeys,
  kValues,    // the heads' outputs
  kLatentUp,  // each head's plain key, and then its value
  // By Gated DeltaNet's key head.
  kDeltaKeys,
  kDeltaValues,
  kDeltaHeads,  // a value for each value head
  // By column.
  kFfn,
  kExpertWidth,
  kSharedWidth,
  kMtpInput,  // a token's embedding, and then the hidden state before it
  kEmbedding,
  kVocab,
};

int64_t size_of(Axis axis, const ModelShape& shape);
/// The size of one head, on an axis that is dealt out by head.
int64_t unit_of(Axis axis, const ModelShape& shape);
Range range_of(Axis axis, const ModelShape& shape, const Shard& shard);

/// Part `index` of `count` things dealt out in order, in whole `unit`s, as evenly as can be.
Range split(int64_t count, int64_t parts, int64_t index, int64_t unit = 1);
/// The same, in proportion to each part's positive ratio.
Range split(int64_t count, std::span<const double> ratios, int64_t index, int64_t unit = 1);

bool all_equal(std::span<const double> ratios);

}  // namespace tandem
