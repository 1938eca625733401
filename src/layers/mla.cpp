#include "layers/mla.hpp"

#include <cmath>

namespace tandem {
namespace {

/// The inner norms were trained with this, whatever the config says.
constexpr float kInnerEpsilon = 1e-6F;

Part query_input(const Weights& weights, const std::string& module) {
  return weights.shape().latent.query_rank > 0 ? Part{module + ".q_a_proj", Axis::kQueryRank}
                                               : Part{module + ".q_proj", Axis::kQueries};
}

ScratchCuts latent_scratch_for(const Weights& weights) {
  const ModelShape& shape = weights.shape();
  const int64_t queries = weights.range_of(Axis::kQueries).size();
  const int64_t rank = shape.latent.query_rank;
  return {(rank > 0 ? rank : queries) + shape.head_dim,
          rank > 0 ? queries : 0,
          weights.range_of(Axis::kValues).size(),
          2 * weights.shard().query_heads.size() * shape.latent.width,
          size_of(Axis::kIndexQueries, shape),
          shape.indexer.head_dim,
          shape.indexer.heads};
}

const Weights::MatrixSlot& up_projection(Weights& weights, const std::string& module, bool keys) {
  const MlaShape& latent = weights.shape().latent;
  const Range rows =
      keys ? Range{0, latent.plain} : Range{latent.plain, latent.plain + latent.value};
  return weights.heads({module + ".kv_b_proj.weight", Axis::kLatentUp}, Axis::kLatent, rows,
                       /*transposed=*/keys);
}

float softmax_scale(const MlaShape& latent, const Rope& rope) {
  return rope.softmax_gain / std::sqrt(static_cast<float>(latent.plain + latent.rotary));
}

}  // namespace

Mla::Mla(Weights& weights, const std::string& module, const Rope& rope, bool neighbours)
    : cache_(weights.kv_cache(weights.shard().kv_heads.size(), weights.shape().head_dim,
                              weights.shape().latent.width)),
      heads_(static_cast<int32_t>(weights.shard().query_heads.size())),
      scratch_(latent_scratch_for(weights)),
      // In this order, the key's short last block of scales comes at the end.
      down_(weights,
            {query_input(weights, module), {module + ".kv_a_proj_with_mqa", Axis::kHeadDim}},
            Axis::kHidden, false),
      latent_norm_(weights.vector({{module + ".kv_a_layernorm.weight", Axis::kLatent}})),
      keys_(up_projection(weights, module, true)),
      values_(up_projection(weights, module, false)),
      output_(weights, {{module + ".o_proj", Axis::kHidden}}, Axis::kValues, false),
      frequencies_(weights.constant(std::as_bytes(std::span(rope.frequencies)))),
      amplitude_(rope.amplitude),
      neighbours_(neighbours),
      scale_(softmax_scale(weights.shape().latent, rope)) {
  weights.declare_work(scratch_.cols(), 7);
  if (weights.shape().latent.query_rank == 0) return;
  expansion_.emplace(QueryExpansion{
      weights.vector({{module + ".q_a_layernorm.weight", Axis::kQueryRank}}),
      Linear(weights, {{module + ".q_b_proj", Axis::kQueries}}, Axis::kQueryRank, false)});
  weights.declare_work(0, 1);
  if (weights.shape().indexer.heads == 0) return;
  const std::string indexer = module + ".indexer.";
  index_.emplace(IndexWeights{
      weights.index_cache(), weights.shape().indexer,
      Linear(weights, {{indexer + "wq_b", Axis::kIndexQueries}}, Axis::kQueryRank, false),
      Linear(weights, {{indexer + "wk", Axis::kIndexDim}}, Axis::kHidden, false),
      weights.vector({{indexer + "k_norm.weight", Axis::kIndexDim}}),
      weights.vector({{indexer + "k_norm.bias", Axis::kIndexDim}}),
      Linear(weights, {{indexer + "weights_proj", Axis::kIndexHeads}}, Axis::kHidden, false)});
  weights.declare_work(0, 8);
}

/// The scores' constant factors are left out, as they change no choice.
void Mla::attend_sparse(const Pass& pass, TensorView input, TensorView query_latent,
                        TensorView queries, TensorView heads) const {
  const Indexer indexer{index_->cache,
                        static_cast<int32_t>(index_->shape.heads),
                        static_cast<int32_t>(index_->shape.top),
                        data_of(index_->norm_weight),
                        data_of(index_->norm_bias),
                        kInnerEpsilon,
                        cache_.head_dim - cache_.latent_dim,
                        data_of(frequencies_),
                        amplitude_};
  const IndexQueries index{scratch_.view(pass, kIndexQueries), scratch_.view(pass, kIndexWeights)};
  const TensorView key = scratch_.view(pass, kIndexKey);
  index_->queries.project(pass, query_latent, index.heads);
  index_->key.project(pass, input, key);
  index_->head_weights.project(pass, input, index.weights);
  pass.backend.rotate_and_store_index(pass.batch, index.heads, key, indexer);

  const TensorView both = scratch_.view(pass, kAbsorbed);
  const TensorView absorbed = both.slice_cols({0, both.cols / 2});
  const TensorView mixed = both.slice_cols({both.cols / 2, both.cols});
  pass.backend.per_head_linear(queries, *keys_, absorbed);
  pass.backend.attend_sparse(pass.batch, index, indexer, absorbed, queries, cache_, scale_, mixed);
  pass.backend.per_head_linear(mixed, *values_, heads);
}

TensorView Mla::queries_from(const Pass& pass, TensorView down) const {
  if (!expansion_) return down;
  const TensorView queries = scratch_.view(pass, kQueries);
  if (index_) {  // which reads the normalised `down` too
    pass.backend.norm(down, data_of(expansion_->norm), kInnerEpsilon);
    expansion_->up.project(pass, down, queries);
  } else {
    pass.backend.normed_linear(down, data_of(expansion_->norm), kInnerEpsilon,
                               expansion_->up.weight(), queries);
  }
  return queries;
}

PartialOutput Mla::operator()(const Pass& pass, TensorView input) const {
  const TensorView heads = scratch_.view(pass, kHeads);
  if (heads_ == 0) return output_.contribute(pass, heads);

  const TensorView down = scratch_.view(pass, kDown);
  const int64_t key_begin = down.cols - cache_.head_dim;
  down_.project(pass, input, down);
  const TensorView queries = queries_from(pass, down.slice_cols({0, key_begin}));
  const MlaRotation rotation{data_of(frequencies_), amplitude_, neighbours_, data_of(latent_norm_),
                             kInnerEpsilon};
  const TensorView keys = down.slice_cols({key_begin, down.cols});
  if (index_) {
    pass.backend.rotate_and_store_latent(pass.batch, queries, heads_, keys, rotation, cache_);
    attend_sparse(pass, input, down.slice_cols({0, key_begin}), queries, heads);
  } else {
    pass.backend.store_and_attend_mla(pass.batch, queries, keys, rotation, {*keys_, *values_},
                                      cache_, scale_, scratch_.view(pass, kAbsorbed), heads);
  }
  return output_.contribute(pass, heads);
}

}  // namespace tandem
