#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/sampling_math.hpp"
#include "kernels/cpu/vector_kernels.hpp"

namespace tandem::cpu {

/// The draw that one logit row leads to.
struct Draw {
  SamplingSettings settings;
  int32_t position;
  std::span<const RankedToken> biases;
  AllowedTokens allowed;
  PendingTokens pending;
};

/// One rank's part of a logit row.
struct LogitShard {
  std::span<const float> logits;
  int32_t first_id;
  bool whole;
  const uint32_t* history;  // of the shard's ids; null unless the row is penalised
};

/// All shards' proposals for one logit row. Shard i's is `proposals[i * stride]`.
struct Reports {
  const Proposal* proposals;
  int shards;
  int64_t stride;
};

/// Backend::propose, weigh and decide for one row at a time. Each thread needs its own.
class Sampler {
 public:
  explicit Sampler(int64_t vocab_size) { sorted_.reserve(vocab_size); }

  /// `scores` is scratch as long as the shard.
  void propose(const VectorKernels& kernels, const LogitShard& shard, const Draw& draw,
               float* scores, Proposal& proposal);
  void weigh(const Reports& reports, std::span<const float> scores, const Draw& draw,
             Masses& masses);
  /// `masses` lie as the proposals do.
  SampledToken decide(const Reports& reports, const Masses* masses, const Draw& draw);

 private:
  /// Joins the shards' candidates. False if a logit was not finite.
  bool collect(const Reports& reports);
  /// The first contender among the candidates that top-p and min-p keep.
  size_t first_kept(const Reports& reports, const Masses* masses, const Draw& draw) const;
  /// The lowest score that the filters keep.
  float cutoff(std::span<const float> scores, const SamplingSettings& settings);

  std::vector<float> sorted_;
  std::vector<RankedToken> top_;
  std::vector<int32_t> ids_;
  std::vector<float> logits_;
  std::vector<float> scores_;
};

}  // namespace tandem::cpu
