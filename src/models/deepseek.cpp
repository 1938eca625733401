// DeepSeek V2, V3 and V3.2, and so R1 and Kimi K2.

#include <algorithm>

#include "core/error.hpp"
#include "layers/mla.hpp"
#include "layers/moe.hpp"
#include "models/decoder.hpp"

namespace tandem {
namespace {

int64_t count_or_zero(const Config& config, std::string_view key, int64_t if_absent) {
  if (!config.has(key)) return if_absent;
  return config.integer(key).value_or(0) == 0 ? 0 : config.size(key);
}

ModelShape read_shape(const Config& config, bool v3) {
  ModelShape shape = read_common_shape(config);
  shape.kv_heads = 1;
  shape.latent = {.width = config.size("kv_lora_rank", 512),
                  .rotary = config.size("qk_rope_head_dim", 64),
                  .plain = config.size("qk_nope_head_dim", 128),
                  .value = config.size("v_head_dim", 128),
                  .query_rank = count_or_zero(config, "q_lora_rank", 1536)};
  const MlaShape& latent = shape.latent;
  shape.head_dim = latent.width + latent.rotary;
  if (latent.rotary % 2 != 0 || std::max({shape.head_dim, latent.plain, latent.value}) > 4096) {
    refuse(
        "{}: qk_rope_head_dim must be even, and no head or latent wider than 4096; restore the "
        "file",
        config.file());
  }
  if (config.has("n_routed_experts") && count_or_zero(config, "n_routed_experts", 0) == 0) {
    return shape;
  }
  const int64_t dense_layers = count_or_zero(config, "first_k_dense_replace", v3 ? 3 : 0);
  const int64_t period = config.size("moe_layer_freq", 1);
  shape.experts =
      read_experts(config, {"n_routed_experts", "num_local_experts", "num_experts"},
                   [&](int64_t layer) { return layer >= dense_layers && layer % period == 0; });
  shape.experts.shared_width =
      shape.experts.width * count_or_zero(config, "n_shared_experts", v3 ? 1 : 2);
  return shape;
}

IndexerShape read_indexer(const Config& config, const MlaShape& latent, int64_t context) {
  const IndexerShape indexer{.heads = config.size("index_n_heads", 64),
                             .head_dim = config.size("index_head_dim", 128),
                             .top = std::min(config.size("index_topk", 2048), context),
                             .context = context};
  if (indexer.heads > kMaxIndexHeads || indexer.head_dim > kMaxIndexDim ||
      indexer.head_dim < latent.rotary || latent.query_rank == 0) {
    refuse(
        "{}: the indexer needs a q_lora_rank, and at most {} heads whose size is from "
        "qk_rope_head_dim to {}; restore the file",
        config.file(), kMaxIndexHeads, kMaxIndexDim);
  }
  return indexer;
}

void read_groups(const Config& config, const ExpertShape& experts, Router& router) {
  router.groups = static_cast<int32_t>(config.size("n_group", 8));
  router.kept_groups = static_cast<int32_t>(config.size("topk_group", 4));
  const int64_t members = experts.count / router.groups;
  if (experts.count % router.groups != 0 || router.kept_groups > router.groups ||
      members * router.kept_groups < experts.chosen || members < router.group_leaders) {
    refuse(
        "{}: {} experts cannot form n_group = {} groups of which topk_group = {} supply {}; "
        "restore the file",
        config.file(), experts.count, router.groups, router.kept_groups, experts.chosen);
  }
}

MoeStyle read_routing(const Config& config, const ExpertShape& experts, bool v3) {
  const std::string method = config.text("topk_method").value_or(v3 ? "noaux_tc" : "greedy");
  const std::string score = config.text("scoring_func").value_or(v3 ? "sigmoid" : "softmax");
  if (method != "greedy" && method != "group_limited_greedy" && method != "noaux_tc") {
    refuse("{}: topk_method \"{}\" is not supported; use greedy, group_limited_greedy or noaux_tc",
           config.file(), method);
  }
  if (score != "softmax" && score != "sigmoid") {
    refuse("{}: scoring_func \"{}\" is not supported; use softmax or sigmoid", config.file(),
           score);
  }
  const bool biased = method == "noaux_tc";
  Router router{
      .chosen = static_cast<int32_t>(experts.chosen),
      .sigmoid = score == "sigmoid",
      .group_leaders = biased ? 2 : 1,
      .normalise = config.flag("norm_topk_prob").value_or(v3),
      .scale = static_cast<float>(config.number("routed_scaling_factor").value_or(v3 ? 2.5 : 1))};
  if (!v3 && router.normalise) {
    // DeepSeek's own V2 code normalises or scales, never both, and leaves a lone expert as it is.
    router.normalise = router.chosen > 1;
    if (router.normalise) router.scale = 1;
  }
  if (method != "greedy") read_groups(config, experts, router);
  return {router, biased};
}

}  // namespace

ModelSpec read_deepseek_spec(const Config& config, const std::string& family) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (config.flag(key).value_or(false)) {
      refuse("{}: {} is not supported in a DeepSeek model; use one without", config.file(), key);
    }
  }
  const bool v3 = family != "deepseek_v2";
  ModelShape shape = read_shape(config, v3);
  const Rope rope = read_rope(config, shape.latent.rotary, v3 ? 4096 : 2048);
  if (family == "deepseek_v32") shape.indexer = read_indexer(config, shape.latent, rope.context);
  const bool neighbours = !v3 || config.flag("rope_interleave").value_or(true);
  const auto attention = [=](Weights& weights, const std::string& prefix, int64_t /*layer*/) {
    return std::make_unique<Mla>(weights, prefix + "self_attn", rope, neighbours);
  };

  const bool sparse = shape.experts.count > 0;
  const MoeStyle routing = sparse ? read_routing(config, shape.experts, v3) : MoeStyle{};
  const auto feed_forward = [=](Weights& weights, const std::string& prefix,
                                int64_t layer) -> std::unique_ptr<Sublayer> {
    if (weights.shape().is_sparse(layer))
      return std::make_unique<Moe>(weights, prefix + "mlp", routing);
    return std::make_unique<Mlp>(weights, prefix + "mlp", Axis::kFfn, false);
  };
  const int64_t mtp_layers = config.integer("num_nextn_predict_layers").value_or(0);
  return {family, shape, rope.context, decoder_of(config, attention, feed_forward),
          v3 && mtp_layers > 0};
}

}  // namespace tandem
