#pragma once

#include <string>

#include "backend/backend.hpp"
#include "comm/control.hpp"
#include "models/model.hpp"
#include "tandem/options.hpp"

namespace tandem {

ParallelismRequest parallelism_request(const EngineOptions& options);

struct LayoutChoice {
  Layout layout;
  std::string reason;  // on rank 0; empty if there is nothing to explain
  /// What would fit, if this layout seems not to. `plan_memory` has the last word on that.
  std::string remedy;
};

/// Collective; all ranks get the same layout. `backend` has nothing loaded, `stored` is the
/// checkpoint's type, and `type` is that of the cache and of what crosses between ranks.
LayoutChoice choose_layout(const EngineOptions& options, const ModelSpec& spec, DType stored,
                           DType type, Backend& backend, Control& control,
                           const Reporter& reporter);

}  // namespace tandem
