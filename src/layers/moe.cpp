#include "layers/moe.hpp"

namespace tandem {

Moe::Moe(Weights& weights, const std::string& module, const MoeStyle& style)
    : router_(style.router),
      gate_(weights, {{module + ".gate", Axis::kRouter}}, Axis::kHidden, false),
      bias_(style.router_bias
                ? weights.vector({{module + ".gate.e_score_correction_bias", Axis::kRouter}})
                : weights.vector({})),
      gate_up_(weights.experts(
          module + ".experts",
          {{"gate_proj.weight", Axis::kExpertWidth}, {"up_proj.weight", Axis::kExpertWidth}},
          Axis::kHidden)),
      down_(weights.experts(module + ".experts", {{"down_proj.weight", Axis::kHidden}},
                            Axis::kExpertWidth)),
      first_expert_(static_cast<int32_t>(weights.shard().experts.begin)),
      shared_gate_(style.shared_gate) {
  if (style.shared_gate) {
    shared_.emplace(weights, module + ".shared_expert", Axis::kSharedWidth, false,
                    module + ".shared_expert_gate");
  } else if (weights.shape().experts.shared_width > 0) {
    shared_.emplace(weights, module + ".shared_experts", Axis::kSharedWidth, false);
  }
  // A shared expert has counted the norm and the two GEMVs, which the others then join.
  weights.declare_work(0, shared_ && !shared_gate_ ? 1 : 4);
}

PartialOutput Moe::operator()(const Pass& pass, TensorView input) const {
  Router router = router_;
  router.bias = data_of(bias_);
  gate_.project(pass, input, pass.router_logits);
  const Routing routing{pass.router_logits, router, pass.choices};
  const Experts experts{*gate_up_, *down_, first_expert_};
  if (shared_ && shared_gate_) {
    pass.backend.route(pass.batch, routing.logits, router, pass.choices);
    (*shared_)(pass, input);
    pass.backend.add_experts(input, pass.choices, router.chosen, experts, pass.partial);
  } else if (shared_) {
    const SharedExpert shared = shared_->as_shared_expert(pass);
    pass.backend.mix_experts(pass.batch, input, routing, experts, &shared, pass.partial);
  } else {
    pass.backend.mix_experts(pass.batch, input, routing, experts, nullptr, pass.partial);
  }
  return {pass.partial};
}

}  // namespace tandem
