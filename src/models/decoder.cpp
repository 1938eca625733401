#include "models/decoder.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "core/error.hpp"
#include "layers/boundary.hpp"
#include "layers/dp_attention.hpp"
#include "layers/mtp_input.hpp"
#include "layers/token_tables.hpp"

namespace tandem {
namespace {

constexpr int64_t kMaxLayers = 4096;
constexpr const char* kEmbedding = "model.embed_tokens";
constexpr const char* kLmHead = "lm_head";

struct Plan {
  SublayerMaker attention;
  SublayerMaker feed_forward;
  float epsilon;
};

std::string layer_name(int64_t index) { return fmt::format("model.layers.{}.", index); }

/// DeepSeek stores it as one more layer. The Qwens that have one are all recurrent.
MtpNames mtp_names(const ModelShape& shape) {
  if (shape.is_recurrent()) {
    return {"mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0.",
            "mtp.norm"};
  }
  const std::string layer = layer_name(shape.layers);
  return {layer + "enorm", layer + "hnorm", layer + "eh_proj", layer, layer + "shared_head.norm"};
}

/// A run of layers, and the norm after them.
class LayerStack {
 public:
  LayerStack(Weights& weights, const Plan& plan, Range layers, const std::string& final_norm)
      : final_norm_(weights, final_norm, plan.epsilon,
                    layers.end < weights.shape().layers ? Place::kEndOfStage : Place::kElsewhere) {
    for (int64_t index = layers.begin; index < layers.end; ++index) {
      const ModelShape& shape = weights.shape();
      const std::string layer = index < shape.layers ? layer_name(index) : mtp_names(shape).layer;
      weights.in_attention(true);
      blocks_.push_back(
          {Boundary(weights, layer + "input_layernorm", plan.epsilon, Place::kBeforeAttention),
           std::make_unique<DpAttention>(plan.attention(weights, layer, index)),
           layer + "self_attn"});
      weights.in_attention(false);
      blocks_.push_back({Boundary(weights, layer + "post_attention_layernorm", plan.epsilon,
                                  Place::kAfterAttention),
                         plan.feed_forward(weights, layer, index), layer + "mlp"});
    }
  }

  /// `input(pass)` gives what the first layer adds to the residual.
  void forward(std::span<const Pass> parts, const auto& input) const {
    std::array<PartialOutput, 2> partials;
    const auto in_turn = [&](const auto& stage) {
      for (size_t i = 0; i < parts.size(); ++i) {
        partials[i] = stage(parts[i], partials[i]);
        if (parts.size() > 1) Boundary::send(parts[i], partials[i]);
      }
    };
    in_turn([&](const Pass& part, const PartialOutput&) { return input(part); });
    for (const Block& block : blocks_) {
      const ProfilerRange range(parts[0].backend, block.name.c_str());
      in_turn([&](const Pass& part, const PartialOutput& x) {
        return (*block.sublayer)(part, block.boundary(part, x));
      });
    }
    for (size_t i = 0; i < parts.size(); ++i) final_norm_(parts[i], partials[i]);
  }

 private:
  using Place = Boundary::Place;

  struct Block {
    Boundary boundary;
    std::unique_ptr<Sublayer> sublayer;
    std::string name;
  };

  Boundary final_norm_;
  std::vector<Block> blocks_;
};

class Decoder final : public Model {
 public:
  Decoder(Weights& weights, const Plan& plan)
      : tables_(weights, kEmbedding, kLmHead),
        layers_(weights, plan, weights.shard().layers, "model.norm") {
    if (!weights.shard().mtp) return;
    const int64_t index = weights.shape().layers;
    const MtpNames names = mtp_names(weights.shape());
    mtp_input_.emplace(weights, names, plan.epsilon);
    mtp_layer_.emplace(weights, plan, Range{index, index + 1}, names.final_norm);
  }

  void forward(std::span<const Pass> parts) const override {
    layers_.forward(parts, [&](const Pass& part) { return tables_.embed(part); });
  }

  void forward_mtp(const Pass& pass, TensorView hidden, const int32_t* rows) const override {
    mtp_layer_->forward({&pass, 1},
                        [&](const Pass&) { return (*mtp_input_)(pass, tables_, hidden, rows); });
  }

  void compute_logits(Backend& backend, TensorView input, TensorView logits) const override {
    tables_.compute_logits(backend, input, logits);
  }

 private:
  TokenTables tables_;
  LayerStack layers_;
  std::optional<MtpInput> mtp_input_;
  std::optional<LayerStack> mtp_layer_;
};

bool lm_head_is_embedding(const Checkpoint& checkpoint, const ModelShape& shape) {
  constexpr int64_t kRowsAtOnce = 256;
  const int64_t table[] = {shape.vocab, shape.hidden};
  for (const char* module : {kLmHead, kEmbedding}) {
    const NamedWeight weight{std::string(module) + ".weight", {shape.vocab, shape.hidden}};
    if (open_stored_codes(checkpoint, *shape.scheme, weight)) return false;
  }
  const auto bytes_of = [&](const std::string& module, Range rows) {
    std::string bytes;
    checkpoint.read(
        module + ".weight", table, rows, {0, shape.hidden}, [&](int64_t, TensorView part) {
          bytes.append(static_cast<const char*>(part.data), part.rows * part.stride_bytes());
        });
    return bytes;
  };
  for (int64_t first = 0; first < shape.vocab; first += kRowsAtOnce) {
    const Range rows{first, std::min(first + kRowsAtOnce, shape.vocab)};
    if (bytes_of(kLmHead, rows) != bytes_of(kEmbedding, rows)) return false;
  }
  return true;
}

}  // namespace

void match_to_weights(ModelShape& shape, const Checkpoint& checkpoint) {
  for (const char* part : {".weight", ".weight_packed", ".qweight"}) {
    if (shape.tied && checkpoint.stores(std::string(kLmHead) + part)) {
      shape.tied = lm_head_is_embedding(checkpoint, shape);
    }
  }
  const MtpNames mtp = mtp_names(shape);
  const bool predicts_ahead = checkpoint.stores(mtp.projection + ".weight") ||
                              checkpoint.stores(mtp.embedding_norm + ".weight");
  const std::string next = layer_name(shape.layers);
  if (checkpoint.stores(next + "input_layernorm.weight") &&
      !(predicts_ahead && next == mtp.layer)) {
    refuse(
        "the weights have more layers than num_hidden_layers in config.json, {}; correct it, or "
        "restore the model's own file",
        shape.layers);
  }
  if (shape.mtp && !predicts_ahead && !checkpoint.is_random()) {
    refuse(
        "the weights have no MTP layer ({}), which many conversions drop; use a checkpoint "
        "that has it, or --speculate ngram or a draft model",
        mtp.projection);
  }
}

ModelBuilder decoder_of(const Config& config, SublayerMaker attention, SublayerMaker feed_forward) {
  const std::string activation = config.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") {
    refuse("{}: hidden_act \"{}\" is not supported; use a model with silu", config.file(),
           activation);
  }
  const Plan plan{std::move(attention), std::move(feed_forward), norm_epsilon(config)};
  return [plan](Weights& weights) { return std::make_unique<Decoder>(weights, plan); };
}

DType stored_type(const Checkpoint& checkpoint, const ModelShape& shape) {
  const std::string embedding = std::string(kEmbedding) + ".weight";
  if (open_stored_codes(checkpoint, *shape.scheme, {embedding, {shape.vocab, shape.hidden}})) {
    return checkpoint.expect("model.norm.weight", std::array{shape.hidden});
  }
  return checkpoint.expect(embedding, std::array{shape.vocab, shape.hidden});
}

float norm_epsilon(const Config& config) {
  return static_cast<float>(config.number("rms_norm_eps").value_or(1e-6));
}

ModelShape read_common_shape(const Config& config, int64_t default_ffn) {
  ModelShape shape{.layers = config.size("num_hidden_layers"),
                   .hidden = config.size("hidden_size"),
                   .query_heads = config.size("num_attention_heads"),
                   .ffn = default_ffn > 0 ? config.size("intermediate_size", default_ffn)
                                          : config.size("intermediate_size"),
                   .vocab = config.size("vocab_size"),
                   .tied = config.flag("tie_word_embeddings").value_or(false)};
  if (shape.layers > kMaxLayers) {
    refuse("{}: num_hidden_layers is {}, and the limit is {}; restore the model's own file",
           config.file(), shape.layers, kMaxLayers);
  }
  return shape;
}

void read_heads(const Config& config, int64_t default_head_dim, ModelShape& shape) {
  shape.kv_heads = config.size("num_key_value_heads", shape.query_heads);
  shape.head_dim = config.size("head_dim", default_head_dim);
  if (shape.query_heads % shape.kv_heads != 0) {
    refuse("{}: num_key_value_heads ({}) must divide num_attention_heads ({}); restore the file",
           config.file(), shape.kv_heads, shape.query_heads);
  }
  if (shape.head_dim == 0 || shape.head_dim % 2 != 0 || shape.head_dim > 4096) {
    refuse("{}: a head size of {} is not supported; it must be even, and at most 4096",
           config.file(), shape.head_dim);
  }
}

ExpertShape read_experts(const Config& config, std::initializer_list<std::string_view> count_keys,
                         const std::function<bool(int64_t layer)>& is_sparse) {
  const auto* key = std::ranges::find_if(
      count_keys, [&](std::string_view one) { return config.integer(one).has_value(); });
  ExpertShape experts{.count = config.size(key == count_keys.end() ? *count_keys.begin() : *key),
                      .chosen = config.size("num_experts_per_tok"),
                      .width = config.size("moe_intermediate_size")};
  if (experts.count > kMaxExperts ||
      experts.chosen > std::min<int64_t>(experts.count, kMaxChosenExperts)) {
    refuse("{}: choosing {} of {} experts is not supported; use at most {} of at most {}",
           config.file(), experts.chosen, experts.count, kMaxChosenExperts, kMaxExperts);
  }
  const int64_t layers = config.size("num_hidden_layers");
  for (int64_t layer = 0; layer < layers; ++layer) experts.sparse.push_back(is_sparse(layer));
  return experts;
}

ExpertShape read_qwen_experts(const Config& config) {
  const std::vector<int64_t> dense = config.integers("mlp_only_layers");
  const int64_t period = config.size("decoder_sparse_step", 1);
  return read_experts(config, {"num_experts", "num_local_experts"}, [&](int64_t layer) {
    return (layer + 1) % period == 0 && std::ranges::count(dense, layer) == 0;
  });
}

}  // namespace tandem
