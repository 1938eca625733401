// The planner's memory figures against what the engine then demands.

#include <gmock/gmock.h>

#include "models/model.hpp"
#include "planner/fit.hpp"
#include "tests/engine/engines.hpp"
#include "tests/support/errors.hpp"

namespace tandem::test {
namespace {

constexpr const char* kFloat8 =
    R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},)";

constexpr const char* kDense = R"("model_type": "llama", "attention_bias": true, "mlp_bias": true,
    "num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 48,
    "tie_word_embeddings": true)";
constexpr const char* kSparse = R"("model_type": "qwen3_moe", "num_attention_heads": 8,
    "num_key_value_heads": 4, "num_experts": 6, "num_experts_per_tok": 2,
    "moe_intermediate_size": 320, "mlp_only_layers": [1])";
constexpr const char* kLatent = R"("model_type": "deepseek_v3", "num_attention_heads": 6,
    "first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2,
    "topk_group": 1, "moe_intermediate_size": 256, "q_lora_rank": 96, "kv_lora_rank": 64,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48, "num_nextn_predict_layers": 1)";

using Case = std::tuple<const char*, bool>;

class Footprints : public testing::TestWithParam<Case> {
 protected:
  Footprints() {
    const auto [family, float8] = GetParam();
    spec_ = read_model_spec(Config::load(folder_.write(
        "config.json", std::string("{") + (float8 ? kFloat8 : "") + family +
                           R"(, "hidden_size": 192, "intermediate_size": 600, "vocab_size": 1001,
                           "num_hidden_layers": 3, "max_position_embeddings": 4096})")));
  }

  const ModelShape& shape() const { return spec_.shape; }

  /// Starts each rank with `part` of the memory that the planner says it needs.
  void start(const Parallelism& ways, double part, Speculation drafts = Speculation::kNone) const {
    EngineOptions options = demo();
    options.model = folder_.path();
    options.load_format = LoadFormat::kDummy;
    options.tensor_parallel_size = ways.tensor;
    options.pipeline_parallel_size = ways.pipeline;
    options.data_parallel_size = ways.data;
    options.enable_expert_parallel = ways.expert;
    options.enable_dp_attention = ways.dp_attention;
    options.max_model_len = 3000;
    options.max_num_seqs = 50;
    options.speculate = drafts;
    Deployment deployment =
        deployment_of(options, drafts == Speculation::kMtp ? with_mtp(spec_) : spec_, false,
                      DType::kBFloat16, DType::kBFloat16);
    if (drafts == Speculation::kDraftModel) {
      options.draft_model = options.model;
      deployment.draft_model = draft_model_cost(spec_, DType::kBFloat16, deployment);
    }
    const Layout layout =
        make_layout(deployment.shape, ways, std::vector<std::string>(ways.ranks()));
    std::vector<Footprint> footprints(ways.ranks());
    for (const int rank : layout.active) footprints[rank] = footprint_of(deployment, layout, rank);
    run_on_ranks(ways.ranks(), [&](const std::shared_ptr<Transport>& transport) {
      EngineOptions own = options;
      own.memory_limit = part * footprints[transport->rank()].need_for(deployment.context).total();
      const Engine engine(own, transport);
    });
  }

 private:
  TempFolder folder_;
  ModelSpec spec_;
};

TEST_P(Footprints, AreEnoughAndLittleMore) {
  for (const int ranks : {1, 3, 4}) {
    for (const Parallelism& ways : parallelisms_for(shape(), ranks)) {
      if (ways.replicas() > 1) continue;
      SCOPED_TRACE(ways.flags());
      EXPECT_NO_THROW(start(ways, 1));
      EXPECT_THAT([&] { start(ways, 0.85); }, Refuses("the model needs"));
    }
  }
}

TEST_P(Footprints, CountTheDrafter) {
  const bool latent = std::get<0>(GetParam()) == kLatent;
  const Speculation drafts = latent ? Speculation::kMtp : Speculation::kDraftModel;
  for (const Parallelism ways : {Parallelism{}, {.tensor = 2, .pipeline = 2}}) {
    EXPECT_NO_THROW(start(ways, 1, drafts));
    EXPECT_THAT([&] { start(ways, 0.95, drafts); }, Refuses("the model needs"));
  }
}

std::string name_of(const testing::TestParamInfo<Case>& info) {
  const auto [family, float8] = info.param;
  return std::string(family == kDense    ? "Dense"
                     : family == kSparse ? "Sparse"
                                         : "Latent") +
         (float8 ? "Float8" : "");
}

INSTANTIATE_TEST_SUITE_P(Planner, Footprints,
                         testing::Combine(testing::Values(kDense, kSparse, kLatent),
                                          testing::Bool()),
                         name_of);

}  // namespace
}  // namespace tandem::test
