#include "worker/sharded_sampler.hpp"

#include <algorithm>

#include "worker/batch_arrays.hpp"

namespace tandem {

SamplerState take_sampler_state(Arena& arena, const SchedulerLimits& limits, int64_t vocab_size) {
  const int64_t slots = max_slots(limits);
  SamplerState state{.last_output = arena.take<int32_t>(slots),
                     .history = arena.take<uint32_t>(slots * vocab_size),
                     .vocab_size = static_cast<int32_t>(vocab_size)};
  if (!limits.drafts.on()) return state;
  state.drafting = arena.take<DraftSlot>(slots);
  // A page more holds any drafts. In fours, each page of context adds the same aligned size.
  state.text_stride = round_up(limits.context, kPageTokens) + kPageTokens;
  state.texts = arena.take<int32_t>(round_up(slots, 4) * state.text_stride);
  return state;
}

std::vector<Range> vocab_shards(const Layout& layout, int rank) {
  std::vector<Range> shards;
  for (const int member : layout.group_of(rank)) shards.push_back(layout.shards[member].vocab);
  return shards;
}

ShardedSampler::ShardedSampler(Arena& arena, std::vector<Range> shards, int member,
                               size_t logit_rows, size_t token_rows, size_t masks)
    : shards_(std::move(shards)), mine_(shards_[member]) {
  for (const Range ids : shards_) stride_ = std::max(stride_, round_up(ids.size(), 8));
  const size_t rows = logit_rows;
  logits_ = arena.take<float>(rows * shards_.size() * stride_);
  scratch_ = arena.take<float>(rows * shards_.size() * stride_);
  proposals_ = arena.take<Proposal>(rows);
  all_proposals_ = arena.take<Proposal>(rows * shards_.size());
  masses_ = arena.take<Masses>(rows);
  all_masses_ = arena.take<Masses>(rows * shards_.size());
  masks_ = arena.take<uint32_t>(masks * mask_words(shards_.back().end));
  tokens_ = arena.take<SampledToken>(token_rows);
}

TensorView ShardedSampler::logits(int64_t rows) const {
  return {logits_, DType::kFloat32, rows, mine_.size(), stride_};
}

TensorView ShardedSampler::gather_whole_rows(Backend& backend, Communicator& group,
                                             int64_t rows) const {
  group.all_gather(logits_, scratch_, rows * stride_ * sizeof(float));
  const TensorView whole = TensorView::dense(logits_, DType::kFloat32, rows, shards_.back().end);
  float* from = scratch_;
  for (const Range ids : shards_) {
    backend.copy({from, DType::kFloat32, rows, ids.size(), stride_}, whole.slice_cols(ids));
    from += rows * stride_;
  }
  return whole;
}

void ShardedSampler::sample(Backend& backend, Communicator& group, const Batch& batch,
                            const SamplerState& state, int64_t first, SampledFrom from) const {
  const int64_t rows = batch.logit_count;
  const auto shards = static_cast<int>(shards_.size());
  const bool whole = shards == 1 || from == SampledFrom::kWholeRows;
  const TensorView own =
      whole && shards > 1 ? gather_whole_rows(backend, group, rows) : logits(rows);
  TensorView scores = own;
  scores.data = scratch_;
  backend.propose(batch, state, own, whole ? 0 : mine_.begin, scores, proposals_);
  if (whole) return backend.decide(batch, state, proposals_, nullptr, 1, tokens_ + first);

  group.all_gather(proposals_, all_proposals_, rows * sizeof(Proposal));
  if (from == SampledFrom::kMasses) {
    backend.weigh(batch, all_proposals_, shards, scores, masses_);
    group.all_gather(masses_, all_masses_, rows * sizeof(Masses));
  }
  backend.decide(batch, state, all_proposals_, all_masses_, shards, tokens_ + first);
}

}  // namespace tandem
