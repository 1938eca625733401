#include "layers/delta_net.hpp"

namespace tandem {
namespace {

/// The parts of a tensor that holds them one after another, or `by_head` in turns.
std::vector<Part> parts_within(const std::string& name, std::initializer_list<Axis> axes,
                               bool by_head, const ModelShape& shape) {
  int64_t rows = 0;
  for (const Axis axis : axes) rows += size_of(axis, shape);
  std::vector<Part> parts;
  int64_t first = 0;
  for (const Axis axis : axes) {
    parts.push_back({name, axis, rows, first, by_head ? rows / shape.delta.key_heads : 0});
    first += by_head ? unit_of(axis, shape) : size_of(axis, shape);
  }
  return parts;
}

std::vector<Part> channel_parts(const std::string& name, const ModelShape& shape) {
  return parts_within(name, {Axis::kDeltaKeys, Axis::kDeltaKeys, Axis::kDeltaValues}, false, shape);
}

std::vector<Part> qkvz_parts(const std::string& module, bool fused, const ModelShape& shape) {
  if (fused) {
    return parts_within(
        module + ".in_proj_qkvz",
        {Axis::kDeltaKeys, Axis::kDeltaKeys, Axis::kDeltaValues, Axis::kDeltaValues}, true, shape);
  }
  std::vector<Part> parts = channel_parts(module + ".in_proj_qkv", shape);
  parts.push_back({module + ".in_proj_z", Axis::kDeltaValues});
  return parts;
}

std::vector<Part> ba_parts(const std::string& module, bool fused, const ModelShape& shape) {
  if (fused) {
    return parts_within(module + ".in_proj_ba", {Axis::kDeltaHeads, Axis::kDeltaHeads}, true,
                        shape);
  }
  return {{module + ".in_proj_b", Axis::kDeltaHeads}, {module + ".in_proj_a", Axis::kDeltaHeads}};
}

ScratchCuts delta_scratch_for(const RecurrentCache& cache) {
  const int64_t values = int64_t{cache.value_heads} * cache.value_dim;
  return {cache.channels() + values, int64_t{2} * cache.value_heads, cache.channels(), values};
}

}  // namespace

DeltaNet::DeltaNet(Weights& weights, const std::string& module, bool fused, float epsilon)
    : cache_(weights.recurrent_cache()),
      scratch_(delta_scratch_for(cache_)),
      qkvz_(weights, qkvz_parts(module, fused, weights.shape()), Axis::kHidden, false),
      ba_(weights, ba_parts(module, fused, weights.shape()), Axis::kHidden, false),
      taps_(weights.taps(channel_parts(module + ".conv1d.weight", weights.shape()))),
      log_rates_(weights.vector({{module + ".A_log", Axis::kDeltaHeads}})),
      step_bias_(weights.vector({{module + ".dt_bias", Axis::kDeltaHeads}})),
      // The one norm of these models that does not add 1.
      norm_(weights.vector({{module + ".norm.weight", Axis::kDeltaValueDim}})),
      output_(weights, {{module + ".out_proj", Axis::kHidden}}, Axis::kDeltaValues, false),
      epsilon_(epsilon) {
  weights.declare_work(scratch_.cols(), 6);
}

PartialOutput DeltaNet::operator()(const Pass& pass, TensorView input) const {
  const TensorView qkvz = scratch_.view(pass, kQkvz);
  const TensorView ba = scratch_.view(pass, kBa);
  const TensorView heads = scratch_.view(pass, kHeads);
  qkvz_.project(pass, input, qkvz);
  ba_.project(pass, input, ba);
  const DeltaWeights weights{data_of(taps_), data_of(log_rates_), data_of(step_bias_),
                             data_of(norm_), epsilon_};
  pass.backend.delta_rule(pass.batch, qkvz, ba, weights, cache_, scratch_.view(pass, kConvolved),
                          heads);
  return output_.contribute(pass, heads);
}

}  // namespace tandem
