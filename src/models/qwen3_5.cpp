// Qwen3.5 and its successors, dense or with experts, and Qwen3-Next. Most of their layers have
// Gated DeltaNet in place of attention.

#include <algorithm>

#include "core/error.hpp"
#include "layers/attention.hpp"
#include "layers/delta_net.hpp"
#include "layers/moe.hpp"
#include "models/decoder.hpp"

namespace tandem {
namespace {

DeltaShape read_delta_shape(const Config& config) {
  constexpr int64_t kMostHeads = 4096;
  const DeltaShape delta{.key_heads = config.size("linear_num_key_heads", 16),
                         .value_heads = config.size("linear_num_value_heads", 32),
                         .key_dim = config.size("linear_key_head_dim", 128),
                         .value_dim = config.size("linear_value_head_dim", 128)};
  if (delta.value_heads % delta.key_heads != 0 || delta.value_heads > kMostHeads) {
    refuse(
        "{}: linear_num_key_heads ({}) must divide linear_num_value_heads ({}), which is at most "
        "{}; restore the file",
        config.file(), delta.key_heads, delta.value_heads, kMostHeads);
  }
  if (std::max(delta.key_dim, delta.value_dim) > kMaxDeltaDim ||
      config.size("linear_conv_kernel_dim", kConvTaps) != kConvTaps) {
    refuse(
        "{}: linear attention must have heads of at most {} and a linear_conv_kernel_dim of {}; "
        "use a model that does",
        config.file(), kMaxDeltaDim, kConvTaps);
  }
  return delta;
}

/// By layer, and then for the MTP layer: whether it has Gated DeltaNet.
std::vector<bool> read_linear_layers(const Config& config, int64_t layers) {
  const std::vector<std::string> types = config.texts("layer_types");
  const int64_t period = config.size("full_attention_interval", 4);
  if (!types.empty() && std::ssize(types) != layers) {
    refuse("{}: layer_types lists {} layers, and num_hidden_layers is {}; correct one of them",
           config.file(), types.size(), layers);
  }
  std::vector<bool> linear(layers + 1);
  for (int64_t layer = 0; layer < layers; ++layer) {
    linear[layer] = types.empty() ? (layer + 1) % period != 0 : types[layer] == "linear_attention";
    if (!types.empty() && !linear[layer] && types[layer] != "full_attention") {
      refuse("{}: layer type \"{}\" is not supported; use linear_attention or full_attention",
             config.file(), types[layer]);
    }
  }
  return linear;
}

}  // namespace

ModelSpec read_qwen3_5_spec(const Config& config, const std::string& family) {
  const bool next = family == "qwen3_next";
  const bool sparse = next || family.starts_with("qwen3_5_moe");
  // A model whose every layer has experts gives no width for an MLP.
  ModelShape shape = read_common_shape(config, sparse ? 5632 : 0);
  read_heads(config, 256, shape);
  shape.delta = read_delta_shape(config);
  shape.norms_add_one = true;
  if (sparse) {
    shape.experts = read_qwen_experts(config);
    shape.experts.shared_width = config.size("shared_expert_intermediate_size", 512);
  }

  const bool biased = config.flag("attention_bias").value_or(false);
  const AttentionStyle style{.rope = read_rope(config, shape.head_dim, 32768, 0.25),
                             .qkv_bias = biased,
                             .output_bias = biased,
                             .head_norms = true,
                             .gated = true,
                             .norm_epsilon = norm_epsilon(config)};
  const auto attention = [style, next, linear = read_linear_layers(config, shape.layers)](
                             Weights& weights, const std::string& prefix,
                             int64_t layer) -> std::unique_ptr<Sublayer> {
    if (!linear[layer]) return std::make_unique<Attention>(weights, prefix + "self_attn", style);
    return std::make_unique<DeltaNet>(weights, prefix + "linear_attn", next, style.norm_epsilon);
  };

  const MoeStyle routing{
      .router = {.chosen = static_cast<int32_t>(shape.experts.chosen),
                 .normalise = !next || config.flag("norm_topk_prob").value_or(true)},
      .shared_gate = true};
  const auto feed_forward = [routing](Weights& weights, const std::string& prefix,
                                      int64_t layer) -> std::unique_ptr<Sublayer> {
    if (weights.shape().is_sparse(layer))
      return std::make_unique<Moe>(weights, prefix + "mlp", routing);
    return std::make_unique<Mlp>(weights, prefix + "mlp", Axis::kFfn, false);
  };
  // Qwen3-Next has an MTP layer, and no key for it.
  return {family, shape, style.rope.context, decoder_of(config, attention, feed_forward),
          config.integer("mtp_num_hidden_layers").value_or(next ? 1 : 0) > 0};
}

}  // namespace tandem
