#include "engine/layout_choice.hpp"

namespace tandem {

ParallelismRequest parallelism_request(const EngineOptions& options) {
  return {options.tensor_parallel_size, options.pipeline_parallel_size, options.data_parallel_size,
          options.enable_expert_parallel, options.enable_dp_attention};
}

LayoutChoice choose_layout(const EngineOptions& options, const ModelSpec& spec, DType /*type*/,
                           Backend& /*backend*/, Control& control) {
  const Parallelism asked = complete(parallelism_request(options), spec.shape, control.size());
  return {make_layout(spec.shape, asked, control.hosts()), ""};
}

}  // namespace tandem
