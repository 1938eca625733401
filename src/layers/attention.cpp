#include "layers/attention.hpp"

#include <algorithm>
#include <cmath>

namespace tandem {
namespace {

ScratchCuts scratch_for(const Weights& weights) {
  const int64_t queries = weights.range_of(Axis::kQueries).size();
  return {queries + 2 * weights.range_of(Axis::kKeys).size(), queries};
}

const Buffer& head_norm(Weights& weights, const std::string& module, bool present) {
  return present ? weights.vector({{module + ".weight", Axis::kHeadDim}}) : weights.vector({});
}

}  // namespace

Attention::Attention(Weights& weights, const std::string& module, const AttentionStyle& style)
    : cache_(weights.kv_cache(weights.shard().kv_heads.size(), weights.shape().head_dim)),
      scratch_(scratch_for(weights)),
      qkv_(weights,
           {{module + ".q_proj", Axis::kQueries},
            {module + ".k_proj", Axis::kKeys},
            {module + ".v_proj", Axis::kKeys}},
           Axis::kHidden, style.qkv_bias),
      output_(weights, {{module + ".o_proj", Axis::kHidden}}, Axis::kValues, style.output_bias),
      query_norm_(head_norm(weights, module + ".q_norm", style.head_norms)),
      key_norm_(head_norm(weights, module + ".k_norm", style.head_norms)),
      frequencies_(weights.constant(std::as_bytes(std::span(style.rope.frequencies)))),
      first_query_(weights.constant(std::as_bytes(std::span(weights.shard().first_query)))),
      amplitude_(style.rope.amplitude),
      norm_epsilon_(style.norm_epsilon),
      scale_(1 / std::sqrt(static_cast<float>(weights.shape().head_dim))) {
  weights.declare_work(scratch_.cols(), 6);
  const std::vector<int32_t>& first = weights.shard().first_query;
  for (size_t k = 1; k < first.size(); ++k) {
    largest_group_ = std::max(largest_group_, first[k] - first[k - 1]);
  }
}

PartialOutput Attention::operator()(const Pass& pass, TensorView input) const {
  const TensorView qkv = scratch_.view(pass, kQkv);
  const TensorView heads = scratch_.view(pass, kHeads);
  const Rotation rotation{data_of(frequencies_), amplitude_, data_of(query_norm_),
                          data_of(key_norm_), norm_epsilon_};
  qkv_.project(pass, input, qkv);
  pass.backend.rotate_and_store(pass.batch, qkv, rotation, cache_);
  pass.backend.attend(pass.batch, qkv.slice_cols({0, heads.cols}),
                      {data_of<int32_t>(first_query_), largest_group_}, cache_, scale_, heads);
  return output_.contribute(pass, heads);
}

}  // namespace tandem
