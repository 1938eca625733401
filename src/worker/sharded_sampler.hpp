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

/// What ranks exchange in order to sample. Each serves the rows that those before it do.
enum class SampledFrom : uint8_t {
  kCandidates,
  kMasses,  // of each shard, in a second small all-gather
  kWholeRows,
};

constexpr SampledFrom needs_of(const SamplingSettings& settings) {
  return settings.needs_whole_row() ? SampledFrom::kWholeRows
         : settings.needs_masses()  ? SampledFrom::kMasses
                                    : SampledFrom::kCandidates;
}

/// Exact sampling from logits that are split between ranks, such that all reach the same token.
class ShardedSampler {
 public:
  /// `arena` is device memory. `shards` are the members' token ids. The LM head takes `logit_rows`
  /// at a time, of `token_rows` in a step.
  ShardedSampler(Arena& arena, std::vector<Range> shards, int member, size_t logit_rows,
                 size_t token_rows, size_t masks = 0);

  /// Where the model puts this rank's logits.
  TensorView logits(int64_t rows) const;
  uint32_t* masks() const { return masks_; }
  const SampledToken* tokens() const { return tokens_; }

  /// Enqueues the draws of `tokens` from `first` on.
  void sample(Backend& backend, Communicator& group, const Batch& batch, const SamplerState& state,
              int64_t first, SampledFrom from) const;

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
  Masses* masses_;
  Masses* all_masses_;
  SampledToken* tokens_;
};

}  // namespace tandem
