// Exact sampling. One block would need half a millisecond to filter 150,000 logits, so a row is cut
// into slices. A block reports on each as if it were a shard, and another merges the reports.
//
// Every branch around a barrier depends only on the row's settings or on a reduction's result, so
// the whole block takes it together.

#include <algorithm>

#include "kernels/cuda/draw.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/values.cuh"

namespace tandem::cuda {
namespace {

constexpr int64_t kMaxSlices = 32;
constexpr int64_t kMinSliceTokens = 256;

/// This rank's part of every logit row.
struct Shard {
  Rows<const float> logits;
  Rows<float> scores;
  int first_id;
  int count;
};

/// The grid is [logit rows, slices], and `reports` is [slices, logit rows]. The candidates are the
/// slice's top-k if the row keeps few, and else the winner of a draw without filters.
__global__ void __launch_bounds__(kMaxSelectThreads, 1)
    slice_kernel(Turn turn, Batch batch, SamplerState state, Shard shard, Proposal* reports) {
  turn.take();
  SelectWorkspace& shared = *dynamic_shared<SelectWorkspace>();
  const int row = batch.logit_rows[blockIdx.x];
  const BatchSequence& sequence = sequence_of(batch, row);
  const SamplingSettings settings = sequence.sampling;
  const auto begin = static_cast<int>(blockIdx.y * shard.count / gridDim.y);
  const int count = static_cast<int>((blockIdx.y + 1) * shard.count / gridDim.y) - begin;
  const int first_id = shard.first_id + begin;
  const float* logits = shard.logits[blockIdx.x] + begin;
  float* scores = shard.scores[blockIdx.x] + begin;
  Proposal& proposal = reports[blockIdx.y * gridDim.x + blockIdx.x];

  // Only a penalised sequence's history is kept up to date.
  const uint32_t* history =
      settings.penalised() ? state.history + int64_t{sequence.slot} * state.vocab_size + first_id
                           : nullptr;
  float max_logit = -INFINITY;
  struct Token {
    float logit;
    uint32_t history;
  };
  const auto pending = PendingTokens::of(batch, state, row);
  const auto token_at = [&](int i) {
    return Token{logits[i], history != nullptr ? history[i] + pending.times(first_id + i) : 0};
  };
  const auto allowed = AllowedTokens::of(batch, static_cast<int>(blockIdx.x), state.vocab_size);
  const auto set_score = [&](int i, float logit, uint32_t seen) {
    scores[i] = allowed.has(first_id + i) ? score_of(logit, seen, settings) : kMasked;
  };
  for_my_share(count, token_at, [&](int i, Token token) {
    max_logit = fabsf(token.logit) < INFINITY ? fmaxf(max_logit, token.logit) : INFINITY;
    set_score(i, token.logit, token.history);
  });
  max_logit = block_reduce(max_logit, Max{});
  const bool finite = max_logit != INFINITY;

  const auto threads = static_cast<int>(blockDim.x);
  for (auto at = static_cast<int>(threadIdx.x); at < sequence.bias_count; at += threads) {
    const RankedToken bias = batch.biases[sequence.first_bias + at];
    if (const int i = bias.id - first_id; i >= 0 && i < count) {
      set_score(i, logits[i] + bias.value, token_at(i).history);
    }
  }

  float exp_sum = 0;
  int top_count = 0;
  int candidate_count = 0;
  if (finite && count > 0) {
    for_my_share(
        count, [&](int i) { return logits[i]; },
        [&](int, float logit) { exp_sum += expf(logit - max_logit); });
    exp_sum =
        block_reduce(exp_sum, Sum{});  // also the barrier between the biases and their readers

    if (const int wanted = min(settings.top_logprobs, kMaxTopLogprobs); wanted > 0) {
      top_count = select_best(shared, ShardEntries{logits, first_id, count}, wanted, wanted,
                              [&](int place, int i) {
                                proposal.top[place] = {first_id + i, logits[i]};
                              });
    }

    const auto nominate = [&](int place, int i) {
      proposal.ids[place] = first_id + i;
      proposal.logits[place] = logits[i];
      proposal.scores[place] = scores[i];
    };
    const ShardEntries entries{scores, first_id, count};
    if (settings.keeps_few()) {
      candidate_count = select_best(shared, entries, settings.top_k, kMaxCandidates, nominate);
    } else {
      const int32_t id = draw(shared, entries, settings, false, batch.token_position(row));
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
  float exp_sum = 0;
  bool finite = true;

  __device__ explicit Softmax(const CandidateEntries& entries) {
    const int shards = entries.shards();
#pragma unroll 8
    for (int s = 0; s < shards; ++s) {
      max_logit = fmaxf(max_logit, entries.shard(s).max_logit);
      finite &= entries.shard(s).finite != 0;
    }
    if (max_logit == -INFINITY) return;  // all are empty
#pragma unroll 8
    for (int s = 0; s < shards; ++s) {
      exp_sum += entries.shard(s).exp_sum * expf(entries.shard(s).max_logit - max_logit);
    }
  }

  __device__ float logprob(float logit) const { return logit - max_logit - logf(exp_sum); }
};

/// Some thread calls emit(place, token) for each of the best `wanted` of the shards' top lists.
/// Returns their number.
template <typename Emit>
__device__ int merge_tops(const CandidateEntries& entries, int wanted, Emit emit) {
  if (wanted <= 0) return 0;
  const int shards = entries.shards();
  const auto threads = static_cast<int>(blockDim.x);
  for (auto at = static_cast<int>(threadIdx.x); at < shards * wanted; at += threads) {
    const Proposal& mine = entries.shard(at / wanted);
    if (at % wanted >= mine.top_count) continue;
    const RankedToken token = mine.top[at % wanted];
    int place = 0;
    for (int s = 0; s < shards; ++s) {
      const Proposal& theirs = entries.shard(s);
      for (int i = 0; i < theirs.top_count && precedes(theirs.top[i], token); ++i) ++place;
    }
    if (place < wanted) emit(place, token);
  }
  int total = 0;
  for (int s = 0; s < shards; ++s) total += entries.shard(s).top_count;
  return min(total, wanted);
}

/// Whether a slice may have had no room for some token that ties with the row's k-th best.
__device__ bool may_lack_ties(const CandidateEntries& slices, int top_k) {
  float left_out = -INFINITY;  // at most
  for_my_entries(slices, [&](int i, float score) {
    if (i % kMaxCandidates == kMaxCandidates - 1) left_out = fmaxf(left_out, score);
  });
  left_out = block_reduce(left_out, Max{});
  if (left_out == -INFINITY) return false;
  float better = 0;
  for_my_entries(slices, [&](int, float score) { better += score > left_out ? 1.0F : 0.0F; });
  return block_reduce(better, Sum{}) < static_cast<float>(top_k);
}

/// Draws among the slices' candidates, and goes back to all the `tokens` only where it must.
__device__ int32_t draw_from_slices(SelectWorkspace& shared, const CandidateEntries& slices,
                                    const ShardEntries& tokens, const SamplingSettings& settings,
                                    int32_t position) {
  const int32_t id = draw(shared, slices, settings, settings.keeps_few(), position);
  if (!settings.filtered()) return id;
  // The winner among all tokens is also the winner among those that pass, if it is one of them.
  const bool stands =
      settings.keeps_few()
          ? !may_lack_ties(slices, settings.top_k)
          : settings.top_k == 0 &&
                is_likely_enough(tokens, settings, tokens.score(id - tokens.first_id));
  return stands ? id : draw(shared, tokens, settings, true, position);
}

/// A block per logit row.
__global__ void __launch_bounds__(kMaxSelectThreads, 1)
    merge_slices_kernel(Turn turn, Batch batch, int vocab_size, Shard shard,
                        const Proposal* reports, int slice_count, Proposal* proposals) {
  turn.take();
  SelectWorkspace& shared = *dynamic_shared<SelectWorkspace>();
  const int row = batch.logit_rows[blockIdx.x];
  const BatchSequence& sequence = sequence_of(batch, row);
  const SamplingSettings settings = sequence.sampling;
  const CandidateEntries slices{reports + blockIdx.x, batch.logit_count,
                                slice_count * kMaxCandidates};
  const ShardEntries tokens{shard.scores[blockIdx.x], shard.first_id, shard.count};
  Proposal& proposal = proposals[blockIdx.x];
  const auto nominate = [&](int place, int32_t id) {
    proposal.ids[place] = id;
    proposal.logits[place] = shard.logits[blockIdx.x][id - shard.first_id];
    proposal.scores[place] = tokens.score(id - shard.first_id);
  };

  const Softmax softmax(slices);
  int top_count = 0;
  int candidate_count = 0;
  if (softmax.finite && shard.count > 0) {
    top_count = merge_tops(slices, min(settings.top_logprobs, kMaxTopLogprobs),
                           [&](int place, RankedToken token) { proposal.top[place] = token; });
    if (settings.keeps_few() && shard.count < vocab_size) {
      candidate_count = select_best(shared, slices, settings.top_k, kMaxCandidates,
                                    [&](int place, int i) { nominate(place, slices.id(i)); });
    } else if (settings.needs_masses() && shard.count < vocab_size) {
      const int32_t position = batch.token_position(row);
      int32_t id = draw(shared, slices, settings, false, position);
      for (; id >= 0 && candidate_count < kMaxCandidates; ++candidate_count) {
        if (threadIdx.x == 0) nominate(candidate_count, id);
        const float floor = tokens.score(id - shard.first_id);
        id = winner_among(tokens, settings, position, [&](float score) { return score > floor; });
      }
    } else {
      const int32_t id =
          draw_from_slices(shared, slices, tokens, settings, batch.token_position(row));
      if (threadIdx.x == 0) nominate(0, id);
      candidate_count = 1;
    }
  }

  if (threadIdx.x == 0) {
    proposal.max_logit = softmax.max_logit;
    proposal.exp_sum = softmax.exp_sum;
    proposal.finite = softmax.finite ? 1 : 0;
    proposal.top_count = top_count;
    proposal.candidate_count = candidate_count;
  }
}

/// A block per logit row.
__global__ void __launch_bounds__(kMaxSelectThreads, 1)
    weigh_kernel(Turn turn, Batch batch, const Proposal* proposals, int shards,
                 Rows<const float> scores, int count, Masses* all) {
  turn.take();
  const int row = batch.logit_rows[blockIdx.x];
  const SamplingSettings settings = sequence_of(batch, row).sampling;
  const CandidateEntries entries{proposals + blockIdx.x, batch.logit_count,
                                 shards * kMaxCandidates};
  if (!settings.needs_masses() || settings.top_p >= 1 || !Softmax(entries).finite) return;
  const ShardEntries tokens{scores[blockIdx.x], 0, count};
  const Filter filter{.best = best_score(entries)};
  const auto weigh_above = [&](float floor, float& to) {
    float mass = 0;
    // With no floor, every score counts: a tiny temperature may have made them all -infinity.
    for_my_entries(tokens, [&](int, float score) {
      if (!(score <= floor)) mass += filter.likelihood(score);
    });
    mass = block_reduce(mass, Sum{});
    if (threadIdx.x == 0) to = mass;
  };
  Masses& masses = all[blockIdx.x];
  weigh_above(NAN, masses.total);
  for_contenders(entries, settings, batch.token_position(row), [&](int place, float score) {
    weigh_above(score, masses.above[place]);
    return false;
  });
}

/// The first contender that top-p and min-p keep. Shard s has `masses[s * entries.shard_stride]`.
__device__ int32_t first_kept(const CandidateEntries& entries, const Masses* masses,
                              const SamplingSettings& settings, int32_t position) {
  const Filter filter{.best = best_score(entries), .min_p = settings.min_p};
  return for_contenders(entries, settings, position, [&](int place, float score) {
    if (!filter.keeps(score) || settings.top_p >= 1) return filter.keeps(score);
    float total = 0;
    float above = 0;
    for (int s = 0; s < entries.shards(); ++s) {
      total += masses[s * entries.shard_stride].total;
      above += masses[s * entries.shard_stride].above[place];
    }
    return above < settings.top_p * total;
  });
}

__global__ void __launch_bounds__(kMaxSelectThreads, 1)
    decide_kernel(Turn turn, Batch batch, SamplerState state, const Proposal* proposals,
                  const Masses* masses, int shards, SampledToken* tokens) {
  turn.take();
  SelectWorkspace& shared = *dynamic_shared<SelectWorkspace>();
  const int row = batch.logit_rows[blockIdx.x];
  const BatchSequence& sequence = sequence_of(batch, row);
  const SamplingSettings settings = sequence.sampling;
  const CandidateEntries entries{proposals + blockIdx.x, batch.logit_count,
                                 shards * kMaxCandidates};
  SampledToken& token = tokens[blockIdx.x];

  const Softmax softmax(entries);
  const bool finite = softmax.finite;
  int32_t id = 0;
  int top_count = 0;
  if (finite) {
    const bool drawn_already = shards == 1 && entries.shard(0).candidate_count == 1;
    const int32_t position = batch.token_position(row);
    id = drawn_already             ? entries.id(0)
         : settings.needs_masses() ? first_kept(entries, masses + blockIdx.x, settings, position)
                                   : draw(shared, entries, settings, settings.filtered(), position);
    for_my_entries(entries, [&](int i, float) {
      if (entries.id(i) == id) token.logprob = softmax.logprob(entries.logit(i));
    });
    top_count = merge_tops(entries, min(settings.top_logprobs, kMaxTopLogprobs),
                           [&](int place, RankedToken top) {
                             token.top[place] = {top.id, softmax.logprob(top.value)};
                           });
  }

  if (threadIdx.x == 0) {
    token.id = id;
    if (!finite) token.logprob = 0;
    token.finite = finite ? 1 : 0;
    token.top_count = top_count;
    const bool is_last = row == sequence.first_row + sequence.rows - 1;
    if (is_last && !sequence.is_padding()) state.last_output[sequence.slot] = id;
  }
}

LaunchShape shape_for(dim3 grid, int64_t entries) {
  return {grid, dim3(block_size_for(entries, 8, kMaxSelectThreads)), sizeof(SelectWorkspace)};
}

}  // namespace

cudaError_t propose(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                    TensorView logits, int64_t first_id, TensorView scores, Proposal* proposals,
                    void* workspace) {
  const int rows = batch.logit_count;
  if (rows == 0) return cudaSuccess;
  // Not by the card's size: ranks that each sample a whole row must add in the same order.
  const auto slices = static_cast<int>(std::clamp<int64_t>(
      std::min(logits.cols / kMinSliceTokens, kEnoughSlices / rows), 1, kMaxSlices));
  const Shard shard{Rows<const float>(logits), Rows<float>(scores), static_cast<int>(first_id),
                    static_cast<int>(logits.cols)};
  auto* reports = static_cast<Proposal*>(workspace);
  const cudaError_t status =
      launch(slice_kernel, shape_for(dim3(rows, slices), logits.cols / slices), stream, batch,
             state, shard, reports);
  if (status != cudaSuccess) return status;
  return launch(merge_slices_kernel, shape_for(dim3(rows), logits.cols), stream, batch,
                state.vocab_size, shard, reports, slices, proposals);
}

cudaError_t weigh(cudaStream_t stream, const Batch& batch, const Proposal* proposals, int shards,
                  TensorView scores, Masses* masses) {
  if (batch.logit_count == 0) return cudaSuccess;
  return launch(weigh_kernel,
                {dim3(batch.logit_count), dim3(block_size_for(scores.cols, 8, kMaxSelectThreads))},
                stream, batch, proposals, shards, Rows<const float>(scores),
                static_cast<int>(scores.cols), masses);
}

cudaError_t decide(cudaStream_t stream, const Batch& batch, const SamplerState& state,
                   const Proposal* proposals, const Masses* masses, int shards,
                   SampledToken* tokens) {
  if (batch.logit_count == 0) return cudaSuccess;
  return launch(decide_kernel, shape_for(dim3(batch.logit_count), int64_t{shards} * kMaxCandidates),
                stream, batch, state, proposals, masses, shards, tokens);
}

}  // namespace tandem::cuda
