#pragma once

// What a rank holds, worked out from sizes alone. It mirrors what the layers declare and what the
// worker and the backends set aside, and errs upwards; tests start engines in exactly this much.

#include <cstdint>

#include "base/dtype.hpp"
#include "layout/layout.hpp"
#include "tandem/options.hpp"

namespace tandem {

/// What a shard reports on one row of logits.
inline constexpr int64_t kProposalBytes = 960;

/// A model, and those of the engine's settings that its memory and speed depend on.
struct Deployment {
  ModelShape shape;
  bool gpu = false;
  int64_t weight_size = 2;    // of a value that is not FP8
  int64_t cache_size = 2;     // of a value in the cache, or in a sum between ranks
  int64_t context = 0;        // the longest that is wanted
  int64_t least_context = 0;  // below which the engine refuses to start
  // Of a replica.
  int64_t sequences = 0;
  int64_t step_tokens = 0;
  int64_t draft_tokens = 0;  // of each lane
};

/// `stored` is the checkpoint's type, and `type` the cache's.
Deployment deployment_of(const EngineOptions& options, const ModelShape& shape,
                         int64_t model_context, bool gpu, DType stored, DType type);
int step_tokens_of(const EngineOptions& options, bool gpu);
int draft_tokens_of(const EngineOptions& options);

struct Mass {
  double values = 0;
  double bytes = 0;
};

/// A shard's weights over all its layers, by the rows that they multiply.
struct ShardWeights {
  Mass attention;     // those of its lane
  Mass feed_forward;  // all
  Mass experts;       // those routed to them
  Mass head;          // those that are sampled
  double other_bytes = 0;

  double bytes() const {
    return attention.bytes + feed_forward.bytes + experts.bytes + head.bytes + other_bytes;
  }
};

ShardWeights weights_of(const Deployment& deployment, const Shard& shard);
/// The weights of the whole model, on one rank.
uint64_t model_bytes(const Deployment& deployment);
/// Of one token, in all the shard's layers.
uint64_t cache_bytes_of(const Deployment& deployment, const Shard& shard);

struct MemoryNeed {
  uint64_t weights = 0;
  uint64_t workspace = 0;
  uint64_t cache = 0;

  uint64_t total() const { return weights + workspace + cache; }
};

/// A rank's memory, which grows by the page with the context.
struct Footprint {
  MemoryNeed fixed;
  MemoryNeed page;

  MemoryNeed need_for(int64_t context) const;
  int64_t longest_context_in(uint64_t room) const;
};

Footprint footprint_of(const Deployment& deployment, const Layout& layout, int rank);

}  // namespace tandem
