#pragma once

#include "layout/layout.hpp"

namespace tandem {

/// What a tensor's dimension counts. That gives both its size and a shard's part of it.
enum class Axis {
  // Whole on every rank.
  kHidden,
  kHeadDim,
  kLatent,
  kQueryRank,
  kRouter,  // a value for each expert
  // By head.
  kQueries,
  kKeys,
  kValues,    // the heads' outputs
  kLatentUp,  // each head's plain key, and then its value
  // By column.
  kFfn,
  kExpertWidth,
  kSharedWidth,
  kEmbedding,
  kVocab,
};

int64_t size_of(Axis axis, const ModelShape& shape);
Range range_of(Axis axis, const ModelShape& shape, const Shard& shard);

}  // namespace tandem
