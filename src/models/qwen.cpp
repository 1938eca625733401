#include <algorithm>
#include <vector>

#include "base/error.hpp"
#include "layers/attention.hpp"
#include "layers/boundary.hpp"
#include "layers/mlp.hpp"
#include "layers/vocabulary.hpp"
#include "models/model.hpp"

namespace tandem {
namespace {

struct Style {
  AttentionStyle attention;
  bool mlp_bias;
  bool tied;
};

class Qwen final : public Model {
 public:
  Qwen(Weights& weights, const Style& style)
      : vocabulary_(weights, "model.embed_tokens", "lm_head", style.tied),
        final_norm_(weights, "model.norm", style.attention.norm_epsilon) {
    const float epsilon = style.attention.norm_epsilon;
    for (int64_t index = 0; index < weights.shape().layers; ++index) {
      const std::string layer = fmt::format("model.layers.{}.", index);
      layers_.push_back({Boundary(weights, layer + "input_layernorm", epsilon),
                         Attention(weights, layer + "self_attn", index, style.attention),
                         Boundary(weights, layer + "post_attention_layernorm", epsilon),
                         Mlp(weights, layer + "mlp", style.mlp_bias)});
    }
  }

  int64_t scratch_cols() const override {
    return std::max({vocabulary_.scratch_cols(), layers_[0].attention.scratch_cols(),
                     layers_[0].mlp.scratch_cols()});
  }

  void forward(const Pass& pass) const override {
    PartialSum x = vocabulary_.embed(pass);
    for (const Layer& layer : layers_) {
      x = layer.attention(pass, layer.before_attention(pass, x));
      x = layer.mlp(pass, layer.before_mlp(pass, x));
    }
    vocabulary_.predict(pass, final_norm_(pass, x));
  }

 private:
  struct Layer {
    Boundary before_attention;
    Attention attention;
    Boundary before_mlp;
    Mlp mlp;
  };

  Vocabulary vocabulary_;
  Boundary final_norm_;
  std::vector<Layer> layers_;
};

ModelShape read_shape(const Config& config, const std::string& family) {
  ModelShape shape{.layers = config.size("num_hidden_layers"),
                   .hidden = config.size("hidden_size"),
                   .query_heads = config.size("num_attention_heads"),
                   .ffn = config.size("intermediate_size"),
                   .vocab = config.size("vocab_size")};
  shape.kv_heads = config.size("num_key_value_heads", shape.query_heads);
  shape.head_dim =
      config.size("head_dim", family == "qwen3" ? 128 : shape.hidden / shape.query_heads);
  if (shape.query_heads % shape.kv_heads != 0) {
    refuse("{}: num_key_value_heads ({}) must divide num_attention_heads ({}); restore the file",
           config.file(), shape.kv_heads, shape.query_heads);
  }
  if (shape.head_dim == 0 || shape.head_dim % 2 != 0 || shape.head_dim > 4096) {
    refuse("{}: a head size of {} is not supported; it must be even, and at most 4096",
           config.file(), shape.head_dim);
  }
  return shape;
}

/// Until the context outgrows a sliding window, sliding and full attention are the same.
void check_no_sliding(const Config& config, int64_t layers, int64_t context) {
  const std::vector<std::string> types = config.texts("layer_types");
  const bool slides = types.empty() ? config.integer("max_window_layers").value_or(28) < layers
                                    : std::ranges::count(types, "sliding_attention") > 0;
  if (!slides || !config.flag("use_sliding_window").value_or(false)) return;
  const int64_t window = config.size("sliding_window", context);
  if (window < context) {
    refuse(
        "{}: sliding-window attention is not supported; set max_position_embeddings to the "
        "window, {}, within which it changes nothing",
        config.file(), window);
  }
}

}  // namespace

ModelSpec read_qwen_spec(const Config& config, const std::string& family) {
  const ModelShape shape = read_shape(config, family);
  const std::string activation = config.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") {
    refuse("{}: hidden_act \"{}\" is not supported; use a model with silu", config.file(),
           activation);
  }
  // Qwen2 always has biases on q, k and v and never on o, and no key says so.
  const bool biased = family != "qwen2" && config.flag("attention_bias").value_or(false);
  const Style style{
      .attention = {.rope = read_rope(config, shape.head_dim, family == "llama" ? 2048 : 32768),
                    .qkv_bias = biased || family == "qwen2",
                    .output_bias = biased,
                    .head_norms = family == "qwen3",
                    .norm_epsilon =
                        static_cast<float>(config.number("rms_norm_eps").value_or(1e-6))},
      .mlp_bias = family == "llama" && config.flag("mlp_bias").value_or(false),
      .tied = config.flag("tie_word_embeddings").value_or(false)};
  check_no_sliding(config, shape.layers, style.attention.rope.context);
  return {family, shape, style.attention.rope.context,
          [style](Weights& weights) { return std::make_unique<Qwen>(weights, style); }};
}

}  // namespace tandem
