#include "layers/attention.hpp"

#include <algorithm>
#include <cmath>

namespace tandem {
namespace {

ScratchCuts scratch_for(const Weights& weights, bool gated) {
  const int64_t queries = weights.range_of(Axis::kQueries).size();
  return {(gated ? 2 : 1) * queries + 2 * weights.range_of(Axis::kKeys).size(), queries};
}

/// Queries, keys, values, and any gates.
std::vector<Part> input_parts(const ModelShape& shape, const std::string& module, bool gated) {
  std::vector<Part> parts{{module + ".q_proj", Axis::kQueries},
                          {module + ".k_proj", Axis::kKeys},
                          {module + ".v_proj", Axis::kKeys}};
  if (!gated) return parts;
  parts[0].fused_rows = 2 * size_of(Axis::kQueries, shape);
  parts[0].head_step = 2 * shape.head_dim;
  parts.push_back(parts[0]);
  parts.back().first = shape.head_dim;
  return parts;
}

const Buffer& head_norm(Weights& weights, const std::string& module, bool present) {
  return present ? weights.norm(module, Axis::kHeadDim) : weights.vector({});
}

}  // namespace

Attention::Attention(Weights& weights, const std::string& module, const AttentionStyle& style)
    : cache_(weights.kv_cache(weights.shard().kv_heads.size(), weights.shape().head_dim)),
      scratch_(scratch_for(weights, style.gated)),
      qkv_(weights, input_parts(weights.shape(), module, style.gated), Axis::kHidden,
           style.qkv_bias),
      output_(weights, {{module + ".o_proj", Axis::kHidden}}, Axis::kValues, style.output_bias),
      query_norm_(head_norm(weights, module + ".q_norm", style.head_norms)),
      key_norm_(head_norm(weights, module + ".k_norm", style.head_norms)),
      frequencies_(weights.constant(std::as_bytes(std::span(style.rope.frequencies)))),
      first_query_(weights.constant(std::as_bytes(std::span(weights.shard().first_query)))),
      unturned_(
          static_cast<int32_t>(weights.shape().head_dim - 2 * std::ssize(style.rope.frequencies))),
      gated_(style.gated),
      amplitude_(style.rope.amplitude),
      norm_epsilon_(style.norm_epsilon),
      scale_(1 / std::sqrt(static_cast<float>(weights.shape().head_dim))) {
  weights.declare_work(scratch_.cols(), gated_ ? 7 : 6);
  const std::vector<int32_t>& first = weights.shard().first_query;
  for (size_t k = 1; k < first.size(); ++k) {
    largest_group_ = std::max(largest_group_, first[k] - first[k - 1]);
  }
}

PartialOutput Attention::operator()(const Pass& pass, TensorView input) const {
  const TensorView projected = scratch_.view(pass, kQkv);
  const TensorView heads = scratch_.view(pass, kHeads);
  const TensorView qkv = projected.slice_cols({0, projected.cols - (gated_ ? heads.cols : 0)});
  const Rotation rotation{data_of(frequencies_), amplitude_,    data_of(query_norm_),
                          data_of(key_norm_),    norm_epsilon_, unturned_};
  qkv_.project(pass, input, projected);
  pass.backend.rotate_and_store(pass.batch, qkv, rotation, cache_);
  pass.backend.attend(pass.batch, qkv.slice_cols({0, heads.cols}),
                      {data_of<int32_t>(first_query_), largest_group_}, cache_, scale_, heads);
  if (gated_) pass.backend.gate(heads, projected.slice_cols({qkv.cols, projected.cols}));
  return output_.contribute(pass, heads);
}

}  // namespace tandem
