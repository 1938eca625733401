#include "tests/backend/sampler.hpp"

#include <numeric>

namespace tandem::test {

Sampler::Sampler(Device& device, int32_t vocab_size)
    : device_(device),
      state_{static_cast<int32_t*>(device.poisoned(kSlots * sizeof(int32_t))),
             static_cast<uint32_t*>(device.poisoned(kSlots * sizeof(uint32_t) * vocab_size)),
             vocab_size} {}

std::vector<SampledToken> Sampler::step(const std::vector<Chunk>& chunks, const Grid& logits,
                                        const std::vector<int64_t>& cuts) {
  Batch batch = device_.batch(chunks);
  batch.targets = targets_;
  batch.masks = masks_;
  device_->record_history(batch, state_);

  const size_t shards = cuts.size() + 1;
  const size_t rows = batch.logit_count;
  auto* proposals = static_cast<Proposal*>(device_.poisoned(shards * rows * sizeof(Proposal)));
  std::vector<TensorView> scores;
  for (size_t shard = 0; shard < shards; ++shard) {
    const Range ids{shard == 0 ? 0 : cuts[shard - 1],
                    shard < cuts.size() ? cuts[shard] : state_.vocab_size};
    scores.push_back(device_.blank(logits.rows, ids.size(), DType::kFloat32, 1));
    device_->propose(batch, state_, device_.put(logits.slice_cols(ids), DType::kFloat32), ids.begin,
                     scores.back(), proposals + shard * rows);
  }
  auto* masses = static_cast<Masses*>(device_.poisoned(shards * rows * sizeof(Masses)));
  for (size_t shard = 0; shards > 1 && shard < shards; ++shard) {
    device_->weigh(batch, proposals, static_cast<int>(shards), scores[shard],
                   masses + shard * rows);
  }
  auto* tokens = static_cast<SampledToken*>(device_.poisoned(rows * sizeof(SampledToken)));
  device_->decide(batch, state_, proposals, masses, static_cast<int>(shards), tokens);
  proposals_ = device_.get(proposals, shards * rows);
  return device_.get(tokens, rows);
}

std::vector<SampledToken> Sampler::draw(const Grid& logits, const SamplingSettings& settings,
                                        int count, const std::vector<int64_t>& cuts) {
  Chunk chunk{.tokens = std::vector<int32_t>(count),
              .logit_rows = std::vector<int32_t>(count),
              .sampling = settings};
  std::iota(chunk.logit_rows.begin(), chunk.logit_rows.end(), 0);
  Grid repeated(count, logits.cols);
  for (int row = 0; row < count; ++row) repeated.paste(row, 0, logits);
  return step({chunk}, repeated, cuts);
}

std::vector<int32_t> Sampler::last_outputs() { return device_.get(state_.last_output, kSlots); }

}  // namespace tandem::test
