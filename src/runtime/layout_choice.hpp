#pragma once

#include <string>

#include "backend/backend.hpp"
#include "comm/control.hpp"
#include "core/reporter.hpp"
#include "planner/prediction.hpp"

namespace tandem {

ParallelismRequest parallelism_request(const EngineOptions& options);

struct LayoutChoice {
  Layout layout;
  std::string reason;      // on rank 0; empty if there is nothing to explain
  std::string suggestion;  // likewise: the option that would put idle ranks to use
  /// What would fit, if this layout seems not to. `plan_memory` has the last word on that.
  std::string remedy;
};

/// Collective; all ranks get the same layout. `backend` has nothing loaded, and `stored` is the
/// checkpoint's type. Only rank 0's `expected` is read.
LayoutChoice choose_layout(const EngineOptions& options, Deployment deployment,
                           const Workload& expected, DType stored, Backend& backend,
                           Control& control, const Reporter& reporter);

}  // namespace tandem
