#pragma once

#include <cstdint>
#include <vector>

#include "base/range.hpp"
#include "layout/shape.hpp"

namespace tandem {

/// One rank's part of every layer. Any range may be empty. KV heads may be on several ranks; all
/// else is on exactly one.
struct Shard {
  Range query_heads;
  Range kv_heads;
  Range ffn;
  Range vocab;
  /// [kv_heads.size() + 1]: where each KV head's queries begin among this shard's query heads.
  std::vector<int32_t> first_query;
  Range experts;
  Range expert_width;  // of each of `experts`
  Range shared_width;
};

struct Layout {
  std::vector<Shard> shards;  // by rank
};

/// Part `index` of `count` things dealt out in order, in whole `unit`s, as evenly as can be.
Range split(int64_t count, int64_t parts, int64_t index, int64_t unit = 1);

/// Works for any number of ranks, whether or not it divides the heads.
Layout tensor_parallel_layout(const ModelShape& shape, int ranks);

}  // namespace tandem
