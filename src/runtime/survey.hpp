#pragma once

// Describing this job's ranks to the planner. A survey is collective, and gives all ranks the same.

#include <numeric>

#include "backend/backend.hpp"
#include "comm/control.hpp"
#include "core/reporter.hpp"
#include "planner/cluster.hpp"
#include "planner/footprint.hpp"
#include "planner/link_probe.hpp"
#include "tandem/options.hpp"

namespace tandem {

/// The ranks and their memory, with no speeds. It costs one exchange.
Cluster survey_memory(const EngineOptions& options, const Backend& backend, Control& control);

/// What the probes take from the model.
struct ProbeLoad {
  WeightFormat stored;
  DType type;
  uint64_t weight_bytes;  // a model that is small enough to stay in a cache is measured there
};

/// `dense` is the type of the weights that are not quantised.
inline ProbeLoad probe_load_of(const Deployment& deployment, DType dense) {
  // On the CPU, integer dot products make GEMMs of grouped weights several times as fast.
  const WeightFormat& usual = deployment.shape.quantization;
  const WeightFormat grouped{usual.type, 1, std::gcd(usual.scale_cols, WeightFormat::kLargestBlock),
                             usual.scale_type};
  const bool kept = usual.grouped() && grouped.scale_cols >= WeightFormat::kLeastGroup;
  return {kept ? grouped : dense, deployment.types.wire, model_bytes(deployment)};
}

/// The same, with the speeds of the devices and of the slowest links. `backend` has nothing loaded.
Cluster survey(const EngineOptions& options, const ProbeLoad& load, Backend& backend,
               Control& control, const Reporter& reporter);

}  // namespace tandem
