#pragma once

#include <string>
#include <vector>

#include "planner/planner.hpp"

namespace tandem {

/// An option that is not set, and that would serve the goal better.
struct Suggestion {
  std::string option;
  std::string condition;  // what the prediction assumes, or what it costs
  Parallelism parallelism;
  double gain;

  std::string text() const;
};

/// The largest gain first. With `keep_layout` they are for that of `chosen`, and else for the best.
std::vector<Suggestion> what_would_help(const Candidate& chosen, bool keep_layout,
                                        const Cluster& cluster, const Deployment& deployment,
                                        const Workload& workload, Goal goal);

}  // namespace tandem
