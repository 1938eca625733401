#include "models/decoder.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.hpp"
#include "layers/boundary.hpp"
#include "layers/in_lane.hpp"
#include "layers/token_tables.hpp"

namespace tandem {
namespace {

constexpr int64_t kMaxLayers = 4096;
constexpr const char* kEmbedding = "model.embed_tokens";

struct Plan {
  SublayerMaker attention;
  SublayerMaker feed_forward;
  float epsilon;
};

class Decoder final : public Model {
 public:
  Decoder(Weights& weights, const Plan& plan)
      : tables_(weights, kEmbedding, "lm_head"), final_norm_(weights, "model.norm", plan.epsilon) {
    const Range layers = weights.shard().layers;
    for (int64_t index = layers.begin; index < layers.end; ++index) {
      const std::string layer = fmt::format("model.layers.{}.", index);
      blocks_.push_back(
          {Boundary(weights, layer + "input_layernorm", plan.epsilon),
           std::make_unique<InLane>(plan.attention(weights, layer + "self_attn", index))});
      blocks_.push_back({Boundary(weights, layer + "post_attention_layernorm", plan.epsilon),
                         plan.feed_forward(weights, layer + "mlp", index)});
    }
  }

  int64_t scratch_cols() const override {
    int64_t cols = 0;
    for (const Block& block : blocks_) cols = std::max(cols, block.sublayer->scratch_cols());
    return cols;
  }

  void forward(std::span<const Pass> parts) const override {
    std::array<PartialSum, 2> sums;
    const auto in_turn = [&](const auto& stage) {
      for (size_t i = 0; i < parts.size(); ++i) {
        sums[i] = Boundary::send(parts[i], stage(parts[i], sums[i]));
      }
    };
    in_turn([&](const Pass& part, const PartialSum&) { return tables_.embed(part); });
    for (const Block& block : blocks_) {
      in_turn([&](const Pass& part, const PartialSum& x) {
        return (*block.sublayer)(part, block.boundary(part, x));
      });
    }
    for (size_t i = 0; i < parts.size(); ++i) final_norm_(parts[i], sums[i]);
  }

  void predict(const Pass& pass) const override { tables_.predict(pass); }

 private:
  struct Block {
    Boundary boundary;
    std::unique_ptr<Sublayer> sublayer;
  };

  TokenTables tables_;
  Boundary final_norm_;
  std::vector<Block> blocks_;
};

}  // namespace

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
  const int64_t table[] = {shape.vocab, shape.hidden};
  return checkpoint.expect(std::string(kEmbedding) + ".weight", table);
}

float norm_epsilon(const Config& config) {
  return static_cast<float>(config.number("rms_norm_eps").value_or(1e-6));
}

ModelShape read_common_shape(const Config& config) {
  ModelShape shape{.layers = config.size("num_hidden_layers"),
                   .hidden = config.size("hidden_size"),
                   .query_heads = config.size("num_attention_heads"),
                   .ffn = config.size("intermediate_size"),
                   .vocab = config.size("vocab_size"),
                   .tied = config.flag("tie_word_embeddings").value_or(false)};
  if (shape.layers > kMaxLayers) {
    refuse("{}: num_hidden_layers is {}, and the limit is {}; restore the model's own file",
           config.file(), shape.layers, kMaxLayers);
  }
  return shape;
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

}  // namespace tandem
