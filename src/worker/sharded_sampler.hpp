#pragma once

#include <vector>

#include "backend/backend.hpp"
#include "comm/communicator.hpp"
#include "core/arena.hpp"
#include "parallel/layout.hpp"
#include "scheduler/step.hpp"

namespace tandem {

/// `arena` is device memory.
SamplerState take_sampler_state(Arena& arena, const SchedulerLimits& limits, int64_t vocab_size);

/// The token ids of each rank of `rank`'s group.
std::vector<Range> vocab_shards(const Layout& layout, int rank);

/// Exact sampling from logits that are split between ranks, such that all reach the same token.
class ShardedSampler {
 public:
  /// `arena` is device memory. `shards` are the members' token ids. The LM head takes `logit_rows`
  /// at a time, of `token_rows` in a step.
  ShardedSampler(Arena& arena, std::vector<Range> shards, int member, size_t logit_rows,
                 size_t token_rows);

  /// Where the model puts this rank's logits.
  TensorView logits(int64_t rows) const;
  uint32_t* masks() const { return masks_; }
  const SampledToken* tokens() const { return tokens_; }

  /// Enqueues the draws of `tokens` from `first` on. Ranks exchange a few candidates, or with
  /// `whole_rows` all their logits.
  void sample(Backend& backend, Communicator& group, const Batch& batch, const SamplerState& state,
              int64_t first, bool whole_rows) const;

 private:
  TensorView gather_whole_rows(Backend& backend, Communicator& group, int64_t rows) const;

  std::vector<Range> shards_;
  Range mine_;
  int64_t stride_ = 0;  // of a shard's logits: the same on all ranks, so that they can be gathered
  float* logits_;
  float* scratch_;
  uint32_t* masks_;
  Proposal* proposals_;
  Proposal* all_proposals_;
  SampledToken* tokens_;
};

}  // namespace tandem
