#pragma once

// Filtering and drawing by one block. Every thread makes each call, and receives the same result.

#include "kernels/common/sampling_math.hpp"
#include "kernels/cuda/select.cuh"

namespace tandem::cuda {

/// The tokens of one shard, as entries of a draw.
struct ShardEntries {
  const float* scores;
  int first_id;
  int count;

  __device__ bool has(int /*i*/) const { return true; }
  __device__ int32_t id(int i) const { return first_id + i; }
  __device__ float score(int i) const { return scores[i]; }
};

/// The candidates of all shards, as entries of a draw: kMaxCandidates places for each shard.
struct CandidateEntries {
  const Proposal* first;
  int shard_stride;
  int count;

  __device__ int shards() const { return count / kMaxCandidates; }
  __device__ const Proposal& shard(int index) const { return first[index * shard_stride]; }
  __device__ const Proposal& owner(int i) const { return shard(i / kMaxCandidates); }
  __device__ bool has(int i) const { return i % kMaxCandidates < owner(i).candidate_count; }
  __device__ int32_t id(int i) const { return owner(i).ids[i % kMaxCandidates]; }
  __device__ float score(int i) const { return owner(i).scores[i % kMaxCandidates]; }
  __device__ float logit(int i) const { return owner(i).logits[i % kMaxCandidates]; }
};

/// Calls visit(i, score) for this thread's share of the entries.
template <typename Entries, typename Visit>
__device__ void for_my_entries(const Entries& entries, Visit visit) {
  for_my_share(
      entries.count, [&](int i) { return entries.score(i); },
      [&](int i, float score) {
        if (entries.has(i)) visit(i, score);
      });
}

/// Which scores pass top-k, top-p and min-p.
struct Filter {
  uint32_t lowest_key = 0;
  float best = 0;
  float min_p = 0;

  /// Relative to the best token's. A tiny temperature may have made both scores infinite.
  __device__ float likelihood(float score) const { return score == best ? 1 : expf(score - best); }
  __device__ bool keeps(float score) const {
    return order_key(score) >= lowest_key && (min_p == 0 || likelihood(score) >= min_p);
  }
};

template <typename Entries>
__device__ float best_score(const Entries& entries) {
  float best = -INFINITY;
  for_my_entries(entries, [&](int, float score) { best = fmaxf(best, score); });
  return block_reduce(best, Max{});
}

template <typename Entries>
__device__ Filter find_filter(SelectWorkspace& shared, const Entries& entries,
                              const SamplingSettings& settings) {
  const auto key_of = [&](int i) { return entries.has(i) ? order_key(entries.score(i)) : 0U; };
  Filter filter{.best = best_score(entries)};

  if (settings.top_k > 0) {
    const auto one = [&](int i) { return entries.has(i) ? 1.0F : 0.0F; };
    const auto limit = static_cast<float>(settings.top_k);
    filter.lowest_key = find_cut(shared, entries.count, key_of, one, limit).key;
  }
  if (settings.top_p < 1) {
    const auto kept = [&](float score) {
      return filter.keeps(score) ? filter.likelihood(score) : 0.0F;
    };
    const auto mass_of = [&](int i) { return entries.has(i) ? kept(entries.score(i)) : 0.0F; };
    float mass = 0;
    for_my_entries(entries, [&](int, float score) { mass += kept(score); });
    const float limit = settings.top_p * block_reduce(mass, Sum{});
    filter.lowest_key = find_cut(shared, entries.count, key_of, mass_of, limit).key;
  }
  filter.min_p = settings.min_p;
  return filter;
}

/// Whether `score` passes top-p and min-p. That takes two passes, where finding the cut takes ten.
template <typename Entries>
__device__ bool is_likely_enough(const Entries& entries, const SamplingSettings& settings,
                                 float score) {
  const Filter filter{.best = best_score(entries), .min_p = settings.min_p};
  if (!filter.keeps(score)) return false;
  if (settings.top_p >= 1) return true;
  float mass = 0;
  float above = 0;
  for_my_entries(entries, [&](int, float other) {
    const float likelihood = filter.likelihood(other);
    mass += likelihood;
    above += other > score ? likelihood : 0.0F;
  });
  mass = block_reduce(mass, Sum{});
  return block_reduce(above, Sum{}) < settings.top_p * mass;
}

/// The id of the entry that has the highest score plus noise, among the scores that it `keeps`; or
/// -1 if there is none.
template <typename Entries, typename Keeps>
__device__ int32_t winner_among(const Entries& entries, const SamplingSettings& settings,
                                int32_t position, Keeps keeps) {
  const uint64_t key = draw_key(settings.seed, position);
  // The value's key above the inverted id, so that the maximum breaks ties towards the lowest id.
  unsigned long long winner = 0;
  for_my_entries(entries, [&](int i, float score) {
    if (!keeps(score)) return;
    const float noise = settings.greedy() ? 0.0F : gumbel(noise_bits(key, entries.id(i)));
    const unsigned long long value = order_key(score + noise);
    winner = Max{}(winner, value << 32 | ~static_cast<uint32_t>(entries.id(i)));
  });
  return static_cast<int32_t>(~static_cast<uint32_t>(block_reduce(winner, Max{})));
}

/// The winner among all entries, or among those that pass the filters if `filtered`.
template <typename Entries>
__device__ int32_t draw(SelectWorkspace& shared, const Entries& entries,
                        const SamplingSettings& settings, bool filtered, int32_t position) {
  const Filter filter = filtered ? find_filter(shared, entries, settings) : Filter{};
  return winner_among(entries, settings, position,
                      [&](float score) { return filter.keeps(score); });
}

/// Calls visit(place, score) for each contender among the candidates, as Backend::propose
/// defines them, until it returns true. Returns the last one's id.
template <typename Visit>
__device__ int32_t for_contenders(const CandidateEntries& entries, const SamplingSettings& settings,
                                  int32_t position, Visit visit) {
  int32_t last = -1;
  float floor = 0;
#pragma unroll 1
  for (int place = 0; place < kMaxCandidates; ++place) {
    const int32_t id = winner_among(entries, settings, position,
                                    [&](float score) { return place == 0 || score > floor; });
    if (id < 0) break;
    last = id;
    float own = -INFINITY;
    for_my_entries(entries, [&](int i, float score) {
      if (entries.id(i) == id) own = score;
    });
    floor = block_reduce(own, Max{});
    if (visit(place, floor)) break;
  }
  return last;
}

}  // namespace tandem::cuda
