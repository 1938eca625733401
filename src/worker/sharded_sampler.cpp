#include "worker/sharded_sampler.hpp"

#include <algorithm>

#include "worker/batch_arrays.hpp"

namespace tandem {

ShardedSampler::ShardedSampler(Arena& arena, const Layout& layout, int rank,
                               const SchedulerLimits& limits)
    : mine_(layout.shards[rank].vocab) {
  for (const int member : layout.group_of(rank)) {
    const Shard& shard = layout.shards[member];
    shards_.push_back(shard.vocab);
    stride_ = std::max(stride_, round_up(shard.vocab.size(), 8));
  }
  const int64_t vocab = shards_.back().end;
  const size_t rows = max_logit_rows(limits);
  const int64_t slots = max_slots(limits);
  state_ = {.last_output = arena.take<int32_t>(slots),
            .history = arena.take<uint32_t>(slots * vocab),
            .vocab_size = static_cast<int32_t>(vocab)};
  logits_ = arena.take<float>(rows * shards_.size() * stride_);
  scratch_ = arena.take<float>(rows * shards_.size() * stride_);
  proposals_ = arena.take<Proposal>(rows);
  all_proposals_ = arena.take<Proposal>(rows * shards_.size());
  masks_ = arena.take<uint32_t>(rows * mask_words(vocab));
  tokens_ = arena.take<SampledToken>(max_rows(limits));
}

TensorView ShardedSampler::logits(int64_t rows) const {
  return {logits_, DType::kFloat32, rows, mine_.size(), stride_};
}

TensorView ShardedSampler::gather_whole_rows(Backend& backend, Communicator& group,
                                             int64_t rows) const {
  group.all_gather(logits_, scratch_, rows * stride_ * sizeof(float));
  const TensorView whole = TensorView::dense(logits_, DType::kFloat32, rows, state_.vocab_size);
  float* from = scratch_;
  for (const Range ids : shards_) {
    backend.copy({from, DType::kFloat32, rows, ids.size(), stride_}, whole.slice_cols(ids));
    from += rows * stride_;
  }
  return whole;
}

void ShardedSampler::sample(Backend& backend, Communicator& group, const Batch& batch,
                            int64_t first, bool whole_rows) const {
  const auto propose = [&](TensorView logits, int64_t first_id) {
    TensorView scores = logits;
    scores.data = scratch_;
    backend.propose(batch, state_, logits, first_id, scores, proposals_);
  };
  const auto shards = static_cast<int>(shards_.size());
  if (shards == 1 || whole_rows) {
    propose(shards == 1 ? logits(batch.logit_count)
                        : gather_whole_rows(backend, group, batch.logit_count),
            0);
    backend.decide(batch, state_, proposals_, 1, tokens_ + first);
  } else {
    propose(logits(batch.logit_count), mine_.begin);
    group.all_gather(proposals_, all_proposals_, batch.logit_count * sizeof(Proposal));
    backend.decide(batch, state_, all_proposals_, shards, tokens_ + first);
  }
}

}  // namespace tandem
