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
      first_expert_(static_cast<int32_t>(weights.shard().experts.begin)) {
  if (style.shared_gate) {
    shared_.emplace(weights, module + ".shared_expert", Axis::kSharedWidth, false,
                    module + ".shared_expert_gate");
  } else if (weights.shape().experts.shared_width > 0) {
    shared_.emplace(weights, module + ".shared_experts", Axis::kSharedWidth, false);
  }
  weights.declare_work(0, shared_ ? 4 : 6);
}

PartialOutput Moe::operator()(const Pass& pass, TensorView input) const {
  Router router = router_;
  router.bias = data_of(bias_);
  gate_.project(pass, input, pass.router_logits);
  pass.backend.route(pass.batch, pass.router_logits, router, pass.choices);
  if (shared_) {
    (*shared_)(pass, input);
  } else {
    pass.backend.zero(pass.partial);
  }
  pass.backend.add_experts(input, pass.choices, router.chosen, {*gate_up_, *down_, first_expert_},
                           pass.partial);
  return {pass.partial};
}

}  // namespace tandem
