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
                               size_t logit_rows, size_t token_rows)
    : shards_(std::move(shards)), mine_(shards_[member]) {
  for (const Range ids : shards_) stride_ = std::max(stride_, round_up(ids.size(), 8));
  const size_t rows = logit_rows;
  logits_ = arena.take<float>(rows * shards_.size() * stride_);
  scratch_ = arena.take<float>(rows * shards_.size() * stride_);
  proposals_ = arena.take<Proposal>(rows);
  all_proposals_ = arena.take<Proposal>(rows * shards_.size());
  masks_ = arena.take<uint32_t>(rows * mask_words(shards_.back().end));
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
                            const SamplerState& state, int64_t first, bool whole_rows) const {
  const auto propose = [&](TensorView logits, int64_t first_id) {
    TensorView scores = logits;
    scores.data = scratch_;
    backend.propose(batch, state, logits, first_id, scores, proposals_);
  };
  const auto shards = static_cast<int>(shards_.size());
  if (shards == 1 || whole_rows) {
    propose(shards == 1 ? logits(batch.logit_count)
                        : gather_whole_rows(backend, group, batch.logit_count),
            0);
    backend.decide(batch, state, proposals_, 1, tokens_ + first);
  } else {
    propose(logits(batch.logit_count), mine_.begin);
    group.all_gather(proposals_, all_proposals_, batch.logit_count * sizeof(Proposal));
    backend.decide(batch, state, all_proposals_, shards, tokens_ + first);
  }
}

}  // namespace tandem
