#include "layout/footprint.hpp"

#include <algorithm>
#include <numeric>

#include "base/batch.hpp"
#include "base/units.hpp"
#include "layout/axis.hpp"

namespace tandem {
namespace {

constexpr int64_t kWord = 4;
/// For the alignment of the workspace's pieces, and of the columns within its scratch.
constexpr int64_t kPaddingBytes = 8192;
constexpr int64_t kPaddingCols = 256;
/// A GPU's ops share a workspace of up to this size, besides what grows with the experts' rows.
constexpr int64_t kGpuSlabBytes = 64 * kMiB;

/// Adds up the matrices of one shard.
class Weigher {
 public:
  Weigher(const Deployment& deployment, const Shard& shard)
      : shape_(deployment.shape), shard_(shard), value_size_(deployment.weight_size) {}

  Range range(Axis axis) const { return range_of(axis, shape_, shard_); }

  void add_wide(Mass& mass, int64_t count, Axis rows) const {
    const double values = 1.0 * count * range(rows).size() * shape_.hidden;
    mass.values += values;
    mass.bytes += values * value_size_;
  }

  /// `count` matrices of `parts`, one above the other. They may be FP8.
  void add(Mass& mass, int64_t count, std::initializer_list<Range> parts, Range cols) const {
    const ScaleBlock block = shape_.scale_block;
    int64_t rows = 0;
    int64_t block_rows = block.rows;
    // Scales are repeated where a part begins within a block.
    for (const Range part : parts) {
      block_rows = std::gcd(block_rows, std::gcd(rows, part.begin));
      rows += part.size();
    }
    const double values = 1.0 * rows * cols.size();
    mass.values += count * values;
    if (block.rows == 0) {
      mass.bytes += count * values * value_size_;
    } else {
      const int64_t across = ceil_div(cols.size(), std::gcd(block.cols, cols.begin));
      mass.bytes += count * (values + 1.0 * kWord * ceil_div(rows, block_rows) * across);
    }
  }

  void add_mlp(Mass& mass, int64_t count, Axis width) const {
    add(mass, count, {range(width), range(width)}, range(Axis::kHidden));
    add(mass, count, {range(Axis::kHidden)}, range(width));
  }

  void add_attention(Mass& mass, int64_t layers) const {
    const Range hidden = range(Axis::kHidden);
    const Range queries = range(Axis::kQueries);
    const LatentShape& latent = shape_.latent;
    add(mass, layers, {hidden}, range(Axis::kValues));
    if (latent.width == 0) {
      return add(mass, layers, {queries, range(Axis::kKeys), range(Axis::kKeys)}, hidden);
    }
    const Range rank = range(Axis::kQueryRank);
    add(mass, layers, {rank.empty() ? queries : rank, range(Axis::kHeadDim)}, hidden);
    add(mass, layers, {queries}, rank);
    const int64_t alignment = std::gcd(latent.plain, latent.value);
    for (const int64_t rows : {latent.plain, latent.value}) {
      add(mass, layers * shard_.query_heads.size(), {{alignment, alignment + rows}},
          range(Axis::kLatent));
    }
  }

  /// A layer's norms, and all the biases that it could have.
  int64_t vector_values() const {
    return 4 * shape_.hidden + 2 * shape_.head_dim + shape_.latent.query_rank +
           shape_.experts.count + range(Axis::kQueries).size() + 2 * range(Axis::kKeys).size() +
           2 * shard_.ffn.size();
  }

 private:
  const ModelShape& shape_;
  const Shard& shard_;
  int64_t value_size_;
};

int64_t sparse_layers(const ModelShape& shape, Range layers) {
  int64_t count = 0;
  for (int64_t layer = layers.begin; layer < layers.end; ++layer) count += shape.is_sparse(layer);
  return count;
}

int64_t scratch_cols(const ModelShape& shape, const Shard& shard) {
  const auto size = [&](Axis axis) { return range_of(axis, shape, shard).size(); };
  const int64_t attention =
      size(Axis::kQueries) + size(Axis::kValues) +
      (shape.latent.width == 0 ? 2 * size(Axis::kKeys)
                               : shape.latent.query_rank + shape.head_dim +
                                     2 * shard.query_heads.size() * shape.latent.width);
  const bool has_dense = sparse_layers(shape, shard.layers) < shard.layers.size();
  return kPaddingCols + std::max({shape.hidden, attention, 3 * shard.shared_width.size(),
                                  has_dense ? 3 * shard.ffn.size() : 0});
}

/// What the backend sets aside for its ops.
int64_t reserved_bytes(const Deployment& deployment, const Shard& shard, int64_t rows) {
  const ModelShape& shape = deployment.shape;
  const int64_t choices = rows * shape.experts.chosen;
  const int64_t width = shard.expert_width.size();
  if (deployment.gpu) {
    return std::max({kGpuSlabBytes, rows * kProposalBytes, choices * 128 * kWord}) +
           choices * (2 * width + 8 * kWord);
  }
  int64_t words = 0;
  if (choices > 0) {
    const int64_t wave = std::max(rows, std::min<int64_t>(choices, 256));
    words += choices + shape.experts.count + wave * (shape.hidden + 2 * width + 64);
  }
  if (shape.latent.width > 0) {
    // A window of tokens whose keys and values are expanded, for several heads at once.
    constexpr int64_t kWindow = 192;
    constexpr int64_t kHead = 128;
    words +=
        kWindow * shape.head_dim +
        std::min<int64_t>(shard.query_heads.size(), 16) *
            (kHead * shape.latent.width + kWindow * (2 * kHead + shape.latent.rotary) + 2 * rows);
  }
  return words * kWord;
}

int64_t sampler_bytes(const Layout& layout, int rank, int64_t slots, int64_t logit_rows) {
  const int64_t members = layout.parallelism.tensor;
  int64_t vocab = 0;
  int64_t widest = 0;
  for (const int member : layout.group_of(rank)) {
    vocab += layout.shards[member].vocab.size();
    widest = std::max(widest, round_up(layout.shards[member].vocab.size(), 8));
  }
  const int64_t row =
      2 * members * widest * kWord + (members + 1) * kProposalBytes + int64_t{sizeof(SampledToken)};
  return slots * (vocab + 1) * kWord + logit_rows * row;
}

}  // namespace

int step_tokens_of(const EngineOptions& options, bool gpu) {
  return options.max_num_batched_tokens.value_or(gpu ? 2048 : 512);
}

int draft_tokens_of(const EngineOptions& options) {
  return options.speculate == Speculation::kNone ? 0 : kMaxDraftTokens;
}

Deployment deployment_of(const EngineOptions& options, const ModelShape& shape,
                         int64_t model_context, bool gpu, DType stored, DType type) {
  const int64_t context = options.max_model_len.value_or(model_context);
  return {
      .shape = shape,
      .gpu = gpu,
      .weight_size = static_cast<int64_t>(size_of(gpu ? type : stored)),
      .cache_size = static_cast<int64_t>(size_of(type)),
      .context = context,
      .least_context = options.max_model_len ? context : std::min<int64_t>(context, kPageTokens),
      .sequences = options.max_num_seqs,
      .step_tokens = step_tokens_of(options, gpu),
      .draft_tokens = draft_tokens_of(options)};
}

ShardWeights weights_of(const Deployment& deployment, const Shard& shard) {
  const ModelShape& shape = deployment.shape;
  const Weigher weigher(deployment, shard);
  const int64_t layers = shard.layers.size();
  const int64_t sparse = sparse_layers(shape, shard.layers);
  ShardWeights weights;
  weigher.add_attention(weights.attention, layers);
  weigher.add_mlp(weights.feed_forward, layers - sparse, Axis::kFfn);
  weigher.add_mlp(weights.feed_forward, sparse, Axis::kSharedWidth);
  weigher.add_wide(weights.feed_forward, sparse, Axis::kRouter);
  weigher.add_mlp(weights.experts, sparse * shard.experts.size(), Axis::kExpertWidth);
  weigher.add_wide(weights.head, 1, Axis::kVocab);
  Mass embedding;
  weigher.add_wide(embedding, shape.tied && shard.embedding == shard.vocab ? 0 : 1,
                   Axis::kEmbedding);
  weights.other_bytes = embedding.bytes + kWord * (layers * weigher.vector_values() + shape.hidden);
  return weights;
}

uint64_t model_bytes(const Deployment& deployment) {
  const Layout alone = make_layout(deployment.shape, {}, std::vector<std::string>(1));
  return static_cast<uint64_t>(weights_of(deployment, alone.shards.front()).bytes());
}

uint64_t cache_bytes_of(const Deployment& deployment, const Shard& shard) {
  const ModelShape& shape = deployment.shape;
  return shard.layers.size() * (shape.latent.width > 0 ? 1 : 2) * shard.kv_heads.size() *
         shape.head_dim * deployment.cache_size;
}

MemoryNeed Footprint::need_for(int64_t context) const {
  const int64_t pages = ceil_div(context, kPageTokens);
  return {fixed.weights, fixed.workspace + pages * page.workspace, pages * page.cache};
}

int64_t Footprint::longest_context_in(uint64_t room) const {
  const uint64_t spare = room - std::min(room, fixed.total());
  return static_cast<int64_t>(spare / page.total()) * kPageTokens;
}

Footprint footprint_of(const Deployment& deployment, const Layout& layout, int rank) {
  const ModelShape& shape = deployment.shape;
  const Shard& shard = layout.shards[rank];
  const int64_t lanes = layout.parallelism.lanes();
  const int64_t slots = round_up(deployment.sequences, lanes);
  const int64_t rows = round_up(deployment.step_tokens, lanes);
  const int64_t logit_rows = std::min(slots + lanes * deployment.draft_tokens, rows);

  const int64_t activation = deployment.gpu ? deployment.cache_size : kWord;
  const int64_t sum = layout.parallelism.tensor > 1 ? activation : kWord;
  const bool gathers = layout.seats[rank].stage > 0 && layout.parallelism.tensor > 1;
  const int64_t row = shape.hidden * ((gathers ? 2 : 1) * kWord + sum + activation) +
                      scratch_cols(shape, shard) * activation +
                      (shape.experts.count + 2 * shape.experts.chosen + 4) * kWord;
  const int64_t slot =
      2 * sizeof(BatchSequence) + (kMaxLogitBiases + kMaxStopTokens + 1) * sizeof(RankedToken);
  const int64_t workspace = kPaddingBytes + rows * row + slots * slot +
                            sampler_bytes(layout, rank, slots, logit_rows) +
                            reserved_bytes(deployment, shard, rows);
  return {.fixed = {.weights = static_cast<uint64_t>(weights_of(deployment, shard).bytes()),
                    .workspace = static_cast<uint64_t>(workspace)},
          .page = {.workspace = static_cast<uint64_t>((slots + lanes * kPageTokens) * kWord),
                   .cache = kPageTokens * cache_bytes_of(deployment, shard)}};
}

}  // namespace tandem
