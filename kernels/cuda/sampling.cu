// Exact sampling, a block per logit row. Every branch around a barrier depends only on the row's
// settings or on a reduction's result, so the whole block takes it together.

#include "kernels/common/sampling_math.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/select.cuh"
#include "kernels/cuda/values.cuh"

namespace tandem::cuda {
namespace {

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
__device__ Filter find_filter(SelectWorkspace& shared, const Entries& entries,
                              const SamplingSettings& settings) {
  const auto key_of = [&](int i) { return entries.has(i) ? order_key(entries.score(i)) : 0U; };
  Filter filter;
  float best = -INFINITY;
  for_my_entries(entries, [&](int, float score) { best = fmaxf(best, score); });
  filter.best = block_reduce(best, Max{});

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

/// The id of the entry that passes the filters and has the highest score plus noise.
template <typename Entries>
__device__ int32_t draw(SelectWorkspace& shared, const Entries& entries,
                        const SamplingSettings& settings, int32_t position) {
  const Filter filter = settings.filtered() ? find_filter(shared, entries, settings) : Filter{};
  const uint64_t key = draw_key(settings.seed, position);
  // The value's key above the inverted id, so that the maximum breaks ties towards the lowest id.
  unsigned long long winner = 0;
  for_my_entries(entries, [&](int i, float score) {
    if (!filter.keeps(score)) return;
    const float noise = settings.greedy() ? 0.0F : gumbel(noise_bits(key, entries.id(i)));
    const unsigned long long value = order_key(score + noise);
    winner = Max{}(winner, value << 32 | ~static_cast<uint32_t>(entries.id(i)));
  });
  return static_cast<int32_t>(~static_cast<uint32_t>(block_reduce(winner, Max{})));
}

__global__ void __launch_bounds__(kMaxSelectThreads, 1)
    propose_kernel(Batch batch, SamplerState state, Rows<const float> all_logits, int first_id,
                   int count, Rows<float> all_scores, Proposal* proposals) {
  SelectWorkspace& shared = *dynamic_shared<SelectWorkspace>();
  const int row = batch.logit_rows[blockIdx.x];
  const BatchSequence& sequence = sequence_of(batch, row);
  const SamplingSettings settings = sequence.sampling;
  const float* logits = all_logits[blockIdx.x];
  float* scores = all_scores[blockIdx.x];
  Proposal& proposal = proposals[blockIdx.x];

  // Only a penalised sequence's history is kept up to date.
  const uint32_t* history =
      settings.penalised() ? state.history + int64_t{sequence.slot} * state.vocab_size + first_id
                           : nullptr;
  float max_logit = -INFINITY;
  struct Token {
    float logit;
    uint32_t history;
  };
  const auto token_at = [&](int i) {
    return Token{logits[i], history != nullptr ? history[i] : 0};
  };
  for_my_share(count, token_at, [&](int i, Token token) {
    max_logit = fabsf(token.logit) < INFINITY ? fmaxf(max_logit, token.logit) : INFINITY;
    scores[i] = score_of(token.logit, token.history, settings);
  });
  max_logit = block_reduce(max_logit, Max{});
  const bool finite = max_logit != INFINITY;

  const auto threads = static_cast<int>(blockDim.x);
  for (auto at = static_cast<int>(threadIdx.x); at < sequence.bias_count; at += threads) {
    const RankedToken bias = batch.biases[sequence.first_bias + at];
    if (const int i = bias.id - first_id; i >= 0 && i < count) {
      scores[i] = score_of(logits[i] + bias.value, token_at(i).history, settings);
    }
  }
  if (sequence.bias_count > 0) __syncthreads();

  float exp_sum = 0;
  int top_count = 0;
  int candidate_count = 0;
  if (finite && count > 0) {
    for_my_share(
        count, [&](int i) { return logits[i]; },
        [&](int, float logit) { exp_sum += expf(logit - max_logit); });
    exp_sum = block_reduce(exp_sum, Sum{});

    if (const int wanted = min(settings.top_logprobs, kMaxTopLogprobs); wanted > 0) {
      top_count = select_best(shared, logits, count, wanted, wanted, [&](int place, int i) {
        proposal.top[place] = {first_id + i, logits[i]};
      });
    }

    const auto nominate = [&](int place, int i) {
      proposal.ids[place] = first_id + i;
      proposal.logits[place] = logits[i];
      proposal.scores[place] = scores[i];
    };
    if (settings.filtered() && count < state.vocab_size) {
      const int wanted = settings.needs_whole_row() ? kMaxCandidates : settings.top_k;
      candidate_count = select_best(shared, scores, count, wanted, kMaxCandidates, nominate);
    } else {
      const int32_t id =
          draw(shared, ShardEntries{scores, first_id, count}, settings, sequence.position_of(row));
      if (threadIdx.x == 0) nominate(0, id - first_id);
      candidate_count = 1;
    }
  }

  if (threadIdx.x == 0) {
    proposal.max_logit = max_logit;
    proposal.exp_sum = exp_sum;
    proposal.finite = finite ? 1 : 0;
    proposal.top_count = top_count;
    proposal.candidate_count = candidate_count;
  }
}

/// The whole row's softmax, from the shards' parts of it.
struct Softmax {
  float max_logit = -INFINITY;
  float log_sum = 0;

  __device__ Softmax(const CandidateEntries& entries, int shards) {
    for (int s = 0; s < shards; ++s) max_logit = fmaxf(max_logit, entries.shard(s).max_logit);
    float sum = 0;
    for (int s = 0; s < shards; ++s) {
      sum += entries.shard(s).exp_sum * expf(entries.shard(s).max_logit - max_logit);
    }
    log_sum = logf(sum);
  }

  __device__ float logprob(float logit) const { return logit - max_logit - log_sum; }
};

/// Writes the best `wanted` of the shards' top lists to `top`, and returns their number.
__device__ int merge_tops(const CandidateEntries& entries, int shards, int wanted,
                          const Softmax& softmax, RankedToken* top) {
  int total = 0;
  for (int s = 0; s < shards; ++s) {
    const Proposal& mine = entries.shard(s);
    total += mine.top_count;
    if (static_cast<int>(threadIdx.x) >= mine.top_count) continue;
    const RankedToken token = mine.top[threadIdx.x];
    int place = 0;
    for (int other = 0; other < shards; ++other) {
      const Proposal& theirs = entries.shard(other);
      for (int i = 0; i < theirs.top_count; ++i) place += precedes(theirs.top[i], token) ? 1 : 0;
    }
    if (place < wanted) top[place] = {token.id, softmax.logprob(token.value)};
  }
  return min(total, wanted);
}

__global__ void __launch_bounds__(kMaxSelectThreads, 1)
    decide_kernel(Batch batch, SamplerState state, const Proposal* proposals, int shards,
                  SampledToken* tokens) {
  static_assert(kMaxTopLogprobs <= kWarpSize, "merge_tops gives a thread to each");
  SelectWorkspace& shared = *dynamic_shared<SelectWorkspace>();
  const int row = batch.logit_rows[blockIdx.x];
  const BatchSequence& sequence = sequence_of(batch, row);
  const SamplingSettings settings = sequence.sampling;
  const CandidateEntries entries{proposals + blockIdx.x, batch.logit_count,
                                 shards * kMaxCandidates};
  SampledToken& token = tokens[blockIdx.x];

  bool finite = true;
  for (int s = 0; s < shards; ++s) finite = finite && entries.shard(s).finite != 0;

  int32_t id = 0;
  int top_count = 0;
  if (finite) {
    id = draw(shared, entries, settings, sequence.position_of(row));
    const Softmax softmax(entries, shards);
    for_my_entries(entries, [&](int i, float) {
      if (entries.id(i) == id) token.logprob = softmax.logprob(entries.logit(i));
    });
    top_count = merge_tops(entries, shards, min(settings.top_logprobs, kMaxTopLogprobs), softmax,
                           token.top);
  }

  if (threadIdx.x == 0) {
    token.id = id;
    if (!finite) token.logprob = 0;
    token.finite = finite ? 1 : 0;
    token.top_count = top_count;
    if (row == sequence.first_row + sequence.rows - 1) state.last_output[sequence.slot] = id;
  }
}

LaunchShape shape_for(const Batch& batch, int64_t entries) {
  return {dim3(batch.logit_count), dim3(block_size_for(entries, 8, kMaxSelectThreads)),
          sizeof(SelectWorkspace)};
}

}  // namespace

cudaError_t propose(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                    TensorView logits, int64_t first_id, TensorView scores, Proposal* proposals) {
  if (batch.logit_count == 0) return cudaSuccess;
  return launch(propose_kernel, shape_for(batch, logits.cols), stream, batch, state,
                Rows<const float>(logits), static_cast<int>(first_id),
                static_cast<int>(logits.cols), Rows<float>(scores), proposals);
}

cudaError_t decide(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                   const Proposal* proposals, int shards, SampledToken* tokens) {
  if (batch.logit_count == 0) return cudaSuccess;
  return launch(decide_kernel, shape_for(batch, int64_t{shards} * kMaxCandidates), stream, batch,
                state, proposals, shards, tokens);
}

}  // namespace tandem::cuda
