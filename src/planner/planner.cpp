#include "planner/planner.hpp"

#include <algorithm>
#include <bit>
#include <tuple>

namespace tandem {
namespace {

constexpr double kMargin = 1.03;
/// Up to so many ranks, or hosts, every count is tried. Beyond it only the powers of two are.
constexpr unsigned kFew = 8;

/// Part of the first host, whole hosts, or everything.
std::vector<int> rank_counts(const Cluster& cluster) {
  const auto per_host = static_cast<int>(
      std::ranges::count(cluster.ranks, cluster.ranks.front().host, &ClusterRank::host));
  const auto tried = [](unsigned count) { return count <= kFew || std::has_single_bit(count); };
  std::vector<int> counts;
  for (int count = 1; count < cluster.size(); ++count) {
    if (tried(count) || (count % per_host == 0 && tried(count / per_host))) counts.push_back(count);
  }
  counts.push_back(cluster.size());
  return counts;
}

auto complexity(const Parallelism& one) {
  return std::tuple(one.tensor, one.pipeline, one.dp_groups(), one.expert);
}

}  // namespace

Workload within_context(Workload expected, const Deployment& deployment) {
  const auto cut = [](int64_t& length, int64_t most) {
    length = std::max<int64_t>(std::min(length, most), 1);
  };
  cut(expected.output_len, deployment.context / 2);
  cut(expected.input_len, deployment.context - expected.output_len);
  return expected;
}

std::vector<Candidate> candidates_for(const Cluster& cluster, const Deployment& deployment,
                                      const Workload& workload) {
  std::vector<Candidate> candidates;
  for (const int ranks : rank_counts(cluster)) {
    std::vector<Parallelism> ways = parallelisms_for(deployment.shape, ranks);
    std::ranges::sort(ways, {}, complexity);
    for (const Parallelism& way : ways) {
      Fit fit = fit_into(cluster, deployment, way);
      if (!fit.fits) continue;
      const Prediction prediction = predict(cluster, deployment, fit, workload);
      candidates.push_back({std::move(fit), prediction});
    }
  }
  return candidates;
}

const Candidate& best_of(const std::vector<Candidate>& candidates, const Deployment& deployment,
                         Goal goal) {
  int64_t context = 0;
  for (const Candidate& one : candidates) context = std::max(context, one.fit.context);
  context = std::min(context, useful_context(deployment));
  const auto seconds = [&](const Candidate& one) {
    return one.fit.context >= context ? one.cost(goal).total() : INFINITY;
  };
  const double least = seconds(*std::ranges::min_element(candidates, {}, seconds));
  return *std::ranges::find_if(
      candidates, [&](const Candidate& one) { return seconds(one) <= least * kMargin; });
}

Fit nearest_fit(const Cluster& cluster, const Deployment& deployment) {
  std::vector<Fit> fits;
  for (const Parallelism& way : parallelisms_for(deployment.shape, cluster.size())) {
    fits.push_back(fit_into(cluster, deployment, way));
  }
  return std::ranges::min(fits, {}, [](const Fit& fit) { return fit.fullest().fullness(); });
}

}  // namespace tandem
