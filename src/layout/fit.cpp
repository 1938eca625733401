#include "layout/fit.hpp"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

constexpr int64_t kUsefulContext = 8192;

Fit fit_with(const Cluster& cluster, const Deployment& deployment, const Parallelism& parallelism,
             const std::vector<double>& shares) {
  Fit fit{.layout = make_layout(deployment.shape, parallelism, cluster.hosts(), shares),
          .shares = shares,
          .memory = std::vector<RankMemory>(cluster.size()),
          .context = deployment.context};
  std::vector<Footprint> footprints(cluster.size());
  for (const int rank : fit.layout.seated) {
    footprints[rank] = footprint_of(deployment, fit.layout, rank);
    fit.memory[rank].room = cluster.room_of(rank, fit.layout);
    fit.context = std::min(fit.context, footprints[rank].longest_context_in(fit.memory[rank].room));
  }
  fit.fits = fit.context >= deployment.least_context;
  fit.cache_tokens = fit.context * deployment.sequences;
  for (const int rank : fit.layout.seated) {
    RankMemory& memory = fit.memory[rank];
    memory.need = footprints[rank].need_for(std::max(fit.context, deployment.least_context));
    const uint64_t token = cache_bytes_of(deployment, fit.layout.shards[rank]);
    if (!fit.fits || token == 0) continue;
    const uint64_t cache = memory.room - memory.need.total() + memory.need.cache;
    fit.cache_tokens = std::min(fit.cache_tokens, static_cast<int64_t>(cache / token));
  }
  return fit;
}

/// What each rank has for weights and cache. A workspace hardly shrinks with its rank's share.
std::vector<double> shares_by_room(const Fit& equal) {
  std::vector<double> shares(equal.memory.size(), 1);
  for (const int rank : equal.layout.seated) {
    // The group's largest, so that members with the same room get the same share.
    uint64_t workspace = 0;
    for (const int member : equal.layout.group_of(rank)) {
      workspace = std::max(workspace, equal.memory[member].need.workspace);
    }
    const uint64_t room = equal.memory[rank].room;
    if (room > workspace) shares[rank] = static_cast<double>(room - workspace);
  }
  return shares;
}

}  // namespace

double RankMemory::fullness() const {
  return static_cast<double>(need.total()) / std::max(static_cast<double>(room), 1.0);
}

const RankMemory& Fit::fullest() const {
  return *std::ranges::max_element(memory, {}, &RankMemory::fullness);
}

int64_t useful_context(const Deployment& deployment) {
  return std::clamp(kUsefulContext, deployment.least_context, deployment.context);
}

Fit fit_into(const Cluster& cluster, const Deployment& deployment, const Parallelism& parallelism) {
  Fit equal = fit_with(cluster, deployment, parallelism, {});
  if (equal.context >= useful_context(deployment)) return equal;
  Fit by_room = fit_with(cluster, deployment, parallelism, shares_by_room(equal));
  const bool better = by_room.context == 0 && equal.context == 0
                          ? by_room.fullest().fullness() < equal.fullest().fullness()
                          : by_room.context > equal.context;
  return better ? by_room : equal;
}

}  // namespace tandem
