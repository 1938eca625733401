#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "parallel/layout.hpp"

namespace tandem {

/// Two ranks all-reduce `bytes` over it in latency + bytes / rate.
struct Link {
  double latency = 0;  // seconds, one way
  double rate = 0;     // bytes a second, each way; between hosts, of all their ranks together
  double burst = 0;    // bytes that a rate limiter lets pass at once, after a pause

  /// For `bytes`, after `pause` seconds with none.
  double seconds_for(double bytes, double pause = 0) const {
    return (bytes - std::min({bytes, burst, pause * rate})) / rate;
  }
};

/// How many times a link's latency, and how many times its bytes, an all-reduce among `members`
/// costs.
inline double rounds_among(int members) { return std::ceil(std::log2(members)); }
inline double traffic_among(int members) { return 2.0 * (members - 1) / members; }

struct DeviceSpeed {
  double bandwidth = 0;  // bytes of weights a second, in a GEMM with one row
  double flop_rate = 0;  // FLOP/s, with many rows
  /// The bandwidth while other hosts rest. It is higher where hosts are guests on one machine.
  double lone_bandwidth = bandwidth;
};

struct ClusterRank {
  std::string host;
  // Ranks with the same number divide a device's memory, or its cores, among those that work.
  int memory_pool = 0;
  int speed_pool = 0;
  uint64_t memory = 0;  // what the ranks of its pool may use together
  uint64_t limit = std::numeric_limits<uint64_t>::max();
  DeviceSpeed speed;  // while all ranks work
};

/// The ranks that a model could run on, as measured or as a file describes them.
struct Cluster {
  bool gpu = false;
  std::vector<ClusterRank> ranks;
  Link within_host;
  Link between_hosts;

  int size() const { return static_cast<int>(ranks.size()); }
  std::vector<std::string> hosts() const;
  int hosts_used_by(const Layout& layout) const;

  // What a working rank has under `layout`, as it inherits from its idle neighbours.
  uint64_t free_memory_of(int rank, const Layout& layout) const;
  DeviceSpeed speed_of(int rank, const Layout& layout) const;
};

/// What Tandem may use of a device. `utilization` applies only to a GPU.
uint64_t usable_bytes(uint64_t free, uint64_t total, bool gpu, double utilization);

/// Takes the noise out of measurements: ranks of about one speed get the same, and every figure is
/// rounded to a coarse scale, memory downwards.
Cluster coarsened(Cluster measured);

/// Such as "0.05 ms and 940 Mbit/s".
std::string describe(Link link);
/// With about three digits, and no exponent.
std::string format_figure(double value);
/// With the two significant digits that a prediction deserves.
std::string format_estimate(double value);

}  // namespace tandem
