#pragma once

// Describing this job's ranks to the planner. A survey is collective, and gives all ranks the same.

#include "backend/backend.hpp"
#include "base/reporter.hpp"
#include "comm/control.hpp"
#include "layout/cluster.hpp"
#include "probe/link_probe.hpp"
#include "tandem/options.hpp"

namespace tandem {

/// Joins ranks as the engine does on `backend`, with sums that travel as `type`.
GroupMaker group_maker(Backend& backend, Control& control, DType type, Reporter reporter);

/// The ranks and their memory, with no speeds. It costs one exchange.
Cluster survey_memory(const EngineOptions& options, const Backend& backend, Control& control);

/// What the probes take from the model.
struct ProbeLoad {
  DType stored;
  DType type;
  uint64_t weight_bytes;  // a model that is small enough to stay in a cache is measured there
};

/// The same, with the speeds of the devices and of the slowest links. `backend` has nothing loaded.
Cluster survey(const EngineOptions& options, const ProbeLoad& load, Backend& backend,
               Control& control, const Reporter& reporter);

}  // namespace tandem
