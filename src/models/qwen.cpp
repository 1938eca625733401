// Qwen2, Qwen3, Qwen3-MoE and Llama, which differ in their biases, per-head norms and experts.

#include <algorithm>
#include <vector>

#include "core/error.hpp"
#include "layers/attention.hpp"
#include "layers/moe.hpp"
#include "models/decoder.hpp"

namespace tandem {
namespace {

constexpr int64_t kDefaultWindow = 4096;

ModelShape read_shape(const Config& config, const std::string& family) {
  ModelShape shape = read_common_shape(config);
  read_heads(config, family == "qwen3" ? 128 : shape.hidden / shape.query_heads, shape);
  if (family == "qwen3_moe") shape.experts = read_qwen_experts(config);
  return shape;
}

/// Until the context outgrows a sliding window, sliding and full attention are the same.
void check_no_sliding(const Config& config, int64_t layers, int64_t context) {
  const std::vector<std::string> types = config.texts("layer_types");
  const bool slides = types.empty() ? config.integer("max_window_layers").value_or(28) < layers
                                    : std::ranges::count(types, "sliding_attention") > 0;
  if (!slides || !config.flag("use_sliding_window").value_or(false)) return;
  const int64_t window =
      config.size("sliding_window", config.has("sliding_window") ? context : kDefaultWindow);
  if (window < context) {
    refuse(
        "{}: sliding-window attention is not supported; set max_position_embeddings to the "
        "window, {}, within which it changes nothing",
        config.file(), window);
  }
}

/// Within its first chunk, dual chunk attention is full attention.
int64_t within_first_chunk(const Config& config, int64_t context) {
  const std::optional<Config> dual = config.object("dual_chunk_attention_config");
  if (!dual) return context;
  return std::clamp<int64_t>(dual->size("chunk_size") - dual->size("local_size"), 1, context);
}

SublayerMaker read_feed_forward(const Config& config, const ExpertShape& experts, bool biased) {
  const MoeStyle routing{{.chosen = static_cast<int32_t>(experts.chosen),
                          .normalise = config.flag("norm_topk_prob").value_or(false)}};
  return
      [=](Weights& weights, const std::string& prefix, int64_t layer) -> std::unique_ptr<Sublayer> {
        if (weights.shape().is_sparse(layer))
          return std::make_unique<Moe>(weights, prefix + "mlp", routing);
        return std::make_unique<Mlp>(weights, prefix + "mlp", Axis::kFfn, biased);
      };
}

}  // namespace

ModelSpec read_qwen_spec(const Config& config, const std::string& family) {
  const ModelShape shape = read_shape(config, family);
  // Qwen2 always has biases on q, k and v and never on o, and no key says so.
  const bool biased = family != "qwen2" && config.flag("attention_bias").value_or(false);
  const AttentionStyle style{
      .rope = read_rope(config, shape.head_dim, family == "llama" ? 2048 : 32768),
      .qkv_bias = biased || family == "qwen2",
      .output_bias = biased,
      .head_norms = family.starts_with("qwen3"),
      .norm_epsilon = norm_epsilon(config)};
  // Qwen3-MoE's window, if it has one, is in every layer.
  check_no_sliding(config, family == "qwen3_moe" ? INT64_MAX : shape.layers, style.rope.context);
  const auto attention = [style](Weights& weights, const std::string& prefix, int64_t /*layer*/) {
    return std::make_unique<Attention>(weights, prefix + "self_attn", style);
  };
  const bool mlp_bias = family == "llama" && config.flag("mlp_bias").value_or(false);
  return {family, shape, within_first_chunk(config, style.rope.context),
          decoder_of(config, attention, read_feed_forward(config, shape.experts, mlp_bias))};
}

}  // namespace tandem
