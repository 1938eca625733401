#include "models/decoder.hpp"

#include <algorithm>
#include <vector>

#include "base/error.hpp"
#include "layers/boundary.hpp"
#include "layers/vocabulary.hpp"

namespace tandem {
namespace {

struct Plan {
  SublayerMaker attention;
  SublayerMaker feed_forward;
  float epsilon;
  bool tied;
};

class Decoder final : public Model {
 public:
  Decoder(Weights& weights, const Plan& plan)
      : vocabulary_(weights, "model.embed_tokens", "lm_head", plan.tied),
        final_norm_(weights, "model.norm", plan.epsilon) {
    for (int64_t index = 0; index < weights.shape().layers; ++index) {
      const std::string layer = fmt::format("model.layers.{}.", index);
      blocks_.push_back({Boundary(weights, layer + "input_layernorm", plan.epsilon),
                         plan.attention(weights, layer + "self_attn", index)});
      blocks_.push_back({Boundary(weights, layer + "post_attention_layernorm", plan.epsilon),
                         plan.feed_forward(weights, layer + "mlp", index)});
    }
  }

  int64_t scratch_cols() const override {
    int64_t cols = vocabulary_.scratch_cols();
    for (const Block& block : blocks_) cols = std::max(cols, block.sublayer->scratch_cols());
    return cols;
  }

  void forward(const Pass& pass) const override {
    PartialSum x = vocabulary_.embed(pass);
    for (const Block& block : blocks_) x = (*block.sublayer)(pass, block.boundary(pass, x));
    vocabulary_.predict(pass, final_norm_(pass, x));
  }

 private:
  struct Block {
    Boundary boundary;
    std::unique_ptr<Sublayer> sublayer;
  };

  Vocabulary vocabulary_;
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
  const Plan plan{std::move(attention), std::move(feed_forward), norm_epsilon(config),
                  config.flag("tie_word_embeddings").value_or(false)};
  return [plan](Weights& weights) { return std::make_unique<Decoder>(weights, plan); };
}

float norm_epsilon(const Config& config) {
  return static_cast<float>(config.number("rms_norm_eps").value_or(1e-6));
}

ExpertShape read_experts(const Config& config, std::initializer_list<std::string_view> count_keys) {
  const auto* key = std::ranges::find_if(
      count_keys, [&](std::string_view one) { return config.integer(one).has_value(); });
  const ExpertShape experts{
      .count = config.size(key == count_keys.end() ? *count_keys.begin() : *key),
      .chosen = config.size("num_experts_per_tok"),
      .width = config.size("moe_intermediate_size")};
  if (experts.count > kMaxExperts ||
      experts.chosen > std::min<int64_t>(experts.count, kMaxChosenExperts)) {
    refuse("{}: choosing {} of {} experts is not supported; use at most {} of at most {}",
           config.file(), experts.chosen, experts.count, kMaxChosenExperts, kMaxExperts);
  }
  return experts;
}

}  // namespace tandem
