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
  std::string reason;  // empty if the options named the layout
};

/// Collective; all ranks get the same layout. `backend` has nothing loaded, and `type` is that of
/// the cache and of what crosses between ranks.
LayoutChoice choose_layout(const EngineOptions& options, const ModelSpec& spec, DType type,
                           Backend& backend, Control& control);

}  // namespace tandem
