#include "planner/fit.hpp"

#include <algorithm>

namespace tandem {
namespace {

Fit fit_with(const Cluster& cluster, const Deployment& deployment, const Parallelism& parallelism,
             const std::vector<double>& ratios) {
  Fit fit{.layout = make_layout(deployment.shape, parallelism, cluster.hosts(), ratios),
          .ratios = ratios,
          .memory = std::vector<RankMemory>(cluster.size()),
          .context = deployment.context};
  std::vector<Footprint> footprints(cluster.size());
  for (const int rank : fit.layout.active) {
    footprints[rank] = footprint_of(deployment, fit.layout, rank);
    fit.memory[rank].free_memory = cluster.free_memory_of(rank, fit.layout);
    fit.context =
        std::min(fit.context, footprints[rank].longest_context_in(fit.memory[rank].free_memory));
  }
  fit.fits = fit.context >= deployment.least_context;
  fit.sequences = deployment.sequences;
  fit.cache_tokens = fit.context * limits_of(deployment, parallelism).sequences;
  for (const int rank : fit.layout.active) {
    RankMemory& memory = fit.memory[rank];
    memory.need = footprints[rank].need_for(std::max(fit.context, deployment.least_context));
    const int64_t more_states = footprints[rank].more_states_in(memory.free_memory);
    fit.sequences =
        std::min(fit.sequences, 1 + more_states - footprints[rank].snapshots_among(more_states));
    const uint64_t token = footprints[rank].page.cache / kPageTokens;
    if (!fit.fits || token == 0) continue;
    const uint64_t states = (1 + more_states) * footprints[rank].state_bytes;
    const uint64_t cache = memory.free_memory - memory.need.total() + memory.need.cache - states;
    fit.cache_tokens = std::min(fit.cache_tokens, static_cast<int64_t>(cache / token));
  }
  return fit;
}

/// What each rank has for weights and cache. A workspace hardly shrinks with its rank's shard.
std::vector<double> ratios_by_memory(const Fit& equal) {
  std::vector<double> ratios(equal.memory.size(), 1);
  for (const int rank : equal.layout.active) {
    // The group's largest, so that members with the same free memory get the same shard size.
    uint64_t workspace = 0;
    for (const int member : equal.layout.group_of(rank)) {
      workspace = std::max(workspace, equal.memory[member].need.workspace);
    }
    const uint64_t free_memory = equal.memory[rank].free_memory;
    if (free_memory > workspace) ratios[rank] = static_cast<double>(free_memory - workspace);
  }
  return ratios;
}

}  // namespace

double RankMemory::fullness() const {
  return static_cast<double>(need.total()) / std::max(static_cast<double>(free_memory), 1.0);
}

const RankMemory& Fit::fullest() const {
  return *std::ranges::max_element(memory, {}, &RankMemory::fullness);
}

int64_t useful_context(const Deployment& deployment) {
  return std::clamp(deployment.preferred_context, deployment.least_context, deployment.context);
}

Fit fit_into(const Cluster& cluster, const Deployment& deployment, const Parallelism& parallelism) {
  Fit equal = fit_with(cluster, deployment, parallelism, {});
  if (equal.context >= useful_context(deployment)) return equal;
  Fit by_memory = fit_with(cluster, deployment, parallelism, ratios_by_memory(equal));
  const bool better = by_memory.context == 0 && equal.context == 0
                          ? by_memory.fullest().fullness() < equal.fullest().fullness()
                          : by_memory.context > equal.context;
  return better ? by_memory : equal;
}

}  // namespace tandem
