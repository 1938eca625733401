#include "layers/linear.hpp"

namespace tandem {
namespace {

std::vector<Part> tensors_of(std::vector<Part> modules, const char* suffix) {
  for (Part& module : modules) module.name += suffix;
  return modules;
}

}  // namespace

Linear::Linear(Weights& weights, const std::vector<Part>& modules, Axis inputs, bool biased)
    : weight_(weights.matrix(tensors_of(modules, ".weight"), inputs)),
      bias_(weights.vector(biased ? tensors_of(modules, ".bias") : std::vector<Part>())) {}

void Linear::project(const Pass& pass, TensorView input, TensorView out) const {
  pass.backend.linear(input, *weight_, data_of(bias_), out);
}

void Linear::project_gated(const Pass& pass, TensorView input, TensorView scratch,
                           TensorView out) const {
  pass.backend.gated_linear(input, *weight_, data_of(bias_), scratch, out);
}

PartialOutput Linear::contribute(const Pass& pass, TensorView input) const {
  pass.backend.linear(input, *weight_, nullptr, pass.partial);
  return {pass.partial, data_of(bias_)};
}

}  // namespace tandem
