#pragma once

#include "comm/control.hpp"
#include "core/reporter.hpp"
#include "planner/footprint.hpp"

namespace tandem {

/// Fits the cache into the memory that the fullest rank has left, before anything is loaded, or
/// refuses with the need and the free memory. Collective; all ranks get the same limits.
/// `remedy` is what the planner says would fit, or empty.
SchedulerLimits plan_memory(const EngineOptions& options, const Deployment& deployment,
                            const Layout& layout, const Backend& backend, Weights& weights,
                            const std::string& remedy, Control& control, const Reporter& reporter);

}  // namespace tandem
