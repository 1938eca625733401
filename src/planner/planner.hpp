#pragma once

#include <vector>

#include "planner/prediction.hpp"

namespace tandem {

struct Candidate {
  Fit fit;
  Prediction prediction;

  const Parallelism& parallelism() const { return fit.layout.parallelism; }
  /// What `goal` would have as small as can be.
  const Cost& cost(Goal goal) const {
    return goal == Goal::kLatency ? prediction.request : prediction.batch_token;
  }
};

/// `expected`, cut to the context, of which the answer gets at most half.
Workload within_context(Workload expected, const Deployment& deployment);

/// The layouts that fit, those that leave ranks idle among them. The simplest come first: by their
/// ranks, and then by how much those talk.
std::vector<Candidate> candidates_for(const Cluster& cluster, const Deployment& deployment,
                                      const Workload& workload);

/// The first of `candidates`, which must not be empty, that holds a useful context and is within 3%
/// of the best such. So layouts that are about as fast never take turns with the noise.
const Candidate& best_of(const std::vector<Candidate>& candidates, const Deployment& deployment,
                         Goal goal);

/// Of the layouts that use all ranks, the one that comes nearest to fitting.
Fit nearest_fit(const Cluster& cluster, const Deployment& deployment);

}  // namespace tandem
