#pragma once

#include <vector>

#include "tests/backend/device.hpp"

namespace tandem::test {

/// Drives the sampling ops as several ranks would, on one device.
class Sampler {
 public:
  static constexpr int kSlots = 4;

  /// Every slot's state starts as garbage.
  Sampler(Device& device, int32_t vocab_size);

  /// Samples from `logits` [logit rows, vocab_size], cut into shards before each id in `cuts`.
  std::vector<SampledToken> step(const std::vector<Chunk>& chunks, const Grid& logits,
                                 const std::vector<int64_t>& cuts = {});

  /// One row of logits, drawn from at the positions 0 to count - 1.
  std::vector<SampledToken> draw(const Grid& logits, const SamplingSettings& settings, int count,
                                 const std::vector<int64_t>& cuts = {});

  /// For the steps that follow, as in Batch.
  void restrict_to(const std::vector<int32_t>& targets, const std::vector<uint32_t>& masks) {
    targets_ = device_.put(targets);
    masks_ = device_.put(masks);
  }

  /// Those of the last step, as [shards, logit rows].
  const std::vector<Proposal>& proposals() const { return proposals_; }
  std::vector<int32_t> last_outputs();

 private:
  Device& device_;
  SamplerState state_;
  const int32_t* targets_ = nullptr;
  const uint32_t* masks_ = nullptr;
  std::vector<Proposal> proposals_;
};

}  // namespace tandem::test
