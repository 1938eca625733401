#pragma once

// The planner's findings, in words.

#include <string>

#include "planner/planner.hpp"

namespace tandem {

/// One sentence on why `chosen`, one of `candidates`, serves `goal`.
std::string reason_for(const Candidate& chosen, const std::vector<Candidate>& candidates,
                       const Cluster& cluster, const Workload& workload, Goal goal);

/// Where `refused` does not fit: other flags that would, or how many such ranks. It needs no
/// speeds.
std::string what_would_fit(const Fit& refused, const Cluster& cluster,
                           const Deployment& deployment);

/// `remedy` is what `what_would_fit` said, or empty.
[[noreturn]] void refuse_for_memory(const RankMemory& memory, bool gpu, bool limited,
                                    const std::string& remedy);

}  // namespace tandem
