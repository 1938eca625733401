#pragma once

#include "base/reporter.hpp"
#include "comm/control.hpp"
#include "scheduler/step.hpp"
#include "tandem/options.hpp"
#include "worker/worker.hpp"

namespace tandem {

/// Fits the cache into the memory that the fullest rank has left, before anything is loaded, or
/// refuses with the need and the room. Collective; all ranks get the same limits.
/// `remedy` is what the planner says would fit, or empty.
SchedulerLimits plan_memory(const EngineOptions& options, const RankParts& parts,
                            const Weights& weights, int64_t model_context,
                            const std::string& remedy, Control& control, const Reporter& reporter);

}  // namespace tandem
