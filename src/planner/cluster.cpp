#include "planner/cluster.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace tandem {
namespace {

/// The rest is left for the libraries' own allocations and for the system.
constexpr double kUsableShare = 0.95;
/// Ranks within this factor of the middle one are taken for the same hardware.
constexpr double kSameSpeed = 1.25;
/// A host that seems less than this much faster alone is taken to have a machine to itself.
constexpr double kLeastLoneGain = 1.1;

// Steps to each doubling.
constexpr double kRateSteps = 8;
constexpr double kLatencySteps = 4;
constexpr double kMemorySteps = 64;

double nearest_step(double value, double steps) {
  return value > 0 ? std::exp2(std::round(std::log2(value) * steps) / steps) : 0;
}

void level(std::vector<ClusterRank>& ranks, double DeviceSpeed::*rate) {
  std::vector<double> all;
  all.reserve(ranks.size());
  for (const ClusterRank& rank : ranks) all.push_back(rank.speed.*rate);
  std::ranges::sort(all);
  const double middle = std::sqrt(all[all.size() / 2] * all[(all.size() - 1) / 2]);
  for (ClusterRank& rank : ranks) {
    double& own = rank.speed.*rate;
    const bool alike = own < middle * kSameSpeed && middle < own * kSameSpeed;
    own = nearest_step(alike ? middle : own, kRateSteps);
  }
}

int workers_in(const Cluster& cluster, int ClusterRank::*pool, int rank, const Layout& layout) {
  return static_cast<int>(std::ranges::count_if(layout.active, [&](int other) {
    return cluster.ranks[other].*pool == cluster.ranks[rank].*pool;
  }));
}

}  // namespace

std::vector<std::string> Cluster::hosts() const {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const ClusterRank& rank : ranks) names.push_back(rank.host);
  return names;
}

int Cluster::hosts_used_by(const Layout& layout) const {
  std::set<std::string_view> used;
  for (const int rank : layout.active) used.insert(ranks[rank].host);
  return static_cast<int>(used.size());
}

uint64_t Cluster::free_memory_of(int rank, const Layout& layout) const {
  const int sharers = workers_in(*this, &ClusterRank::memory_pool, rank, layout);
  return std::min(ranks[rank].memory / sharers, ranks[rank].limit);
}

DeviceSpeed Cluster::speed_of(int rank, const Layout& layout) const {
  const int sharers = workers_in(*this, &ClusterRank::speed_pool, rank, layout);
  DeviceSpeed speed;
  for (const ClusterRank& other : ranks) {
    if (other.speed_pool != ranks[rank].speed_pool) continue;
    speed.bandwidth += other.speed.bandwidth / sharers;
    speed.lone_bandwidth += other.speed.lone_bandwidth / sharers;
    speed.flop_rate += other.speed.flop_rate / sharers;
  }
  return speed;
}

uint64_t usable_bytes(uint64_t free, uint64_t total, bool gpu, double utilization) {
  const double usable = static_cast<double>(free) * kUsableShare;
  return static_cast<uint64_t>(gpu ? std::min(usable, static_cast<double>(total) * utilization)
                                   : usable);
}

Cluster coarsened(Cluster measured) {
  level(measured.ranks, &DeviceSpeed::bandwidth);
  level(measured.ranks, &DeviceSpeed::flop_rate);
  level(measured.ranks, &DeviceSpeed::lone_bandwidth);
  for (ClusterRank& rank : measured.ranks) {
    DeviceSpeed& speed = rank.speed;
    if (speed.lone_bandwidth < speed.bandwidth * kLeastLoneGain) {
      speed.lone_bandwidth = speed.bandwidth;
    }
    const double steps = std::floor(std::log2(rank.memory) * kMemorySteps);
    rank.memory = static_cast<uint64_t>(std::exp2(steps / kMemorySteps));
  }
  for (Link* link : {&measured.within_host, &measured.between_hosts}) {
    *link = {nearest_step(link->latency, kLatencySteps), nearest_step(link->rate, kRateSteps),
             nearest_step(link->burst, kRateSteps)};
  }
  return measured;
}

std::string describe(Link link) {
  const double megabits = link.rate * 8e-6;
  const bool fast = megabits >= 1000;
  return fmt::format("{} ms and {} {}bit/s", format_figure(link.latency * 1e3),
                     format_figure(fast ? megabits / 1000 : megabits), fast ? 'G' : 'M');
}

std::string format_estimate(double value) {
  if (!(value > 0) || std::isinf(value)) return fmt::format("{}", value);
  const double unit = std::pow(10.0, std::floor(std::log10(value)) - 1);
  const double rounded = std::round(value / unit) * unit;
  return fmt::format("{:.{}f}", rounded,
                     std::max(1 - static_cast<int>(std::floor(std::log10(rounded))), 0));
}

std::string format_figure(double value) {
  const int decimals = value > 0 ? 2 - static_cast<int>(std::floor(std::log10(value))) : 0;
  return fmt::format("{:.{}f}", value, std::clamp(decimals, 0, 4));
}

}  // namespace tandem
