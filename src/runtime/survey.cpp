#include "runtime/survey.hpp"

#include <sched.h>

#include <algorithm>

#include "backend/cuda/cuda_backend.hpp"
#include "planner/device_probe.hpp"
#include "runtime/cpu_share.hpp"
#include "runtime/device.hpp"
#include "util/strings.hpp"
#include "util/wire.hpp"

namespace tandem {
namespace {

/// What NCCL may yet take of a GPU for the layout's groups: a fiftieth of it, up to this.
constexpr size_t kMostForGroups = 1024 * kMiB;

/// The same for the ranks of a host whose speed goes to the others when they are idle.
uint64_t cores_of(const EngineOptions& options, const DeviceInfo& device, int rank) {
  if (device.kind == "cuda") return std::hash<std::string>()(device.id);
  if (options.threads) return rank;
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  sched_getaffinity(0, sizeof cpus, &cpus);
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&cpus), sizeof cpus});
}

Cluster gather(const EngineOptions& options, const DeviceInfo& device, uint64_t memory,
               DeviceSpeed speed, Control& control) {
  std::string own;
  WireWriter(own).values(uint64_t{std::hash<std::string>()(device.id)},
                         cores_of(options, device, control.rank()), memory,
                         options.memory_limit.value_or(ClusterRank().limit), speed);
  const std::vector<std::string> all = control.all_gather(own);

  Cluster cluster{.gpu = device.kind == "cuda", .ranks = std::vector<ClusterRank>(control.size())};
  std::vector<uint64_t> devices(control.size());
  std::vector<uint64_t> cores(control.size());
  for (int index = 0; index < control.size(); ++index) {
    ClusterRank& rank = cluster.ranks[index];
    WireReader(all[index])
        .values(devices[index], cores[index], rank.memory, rank.limit, rank.speed);
    rank.host = control.host(index);
    const auto first_with = [&](const std::vector<uint64_t>& ids) {
      int first = 0;
      while (ids[first] != ids[index] || control.host(first) != rank.host) ++first;
      return first;
    };
    rank.memory_pool = first_with(devices);
    rank.speed_pool = first_with(cores);
  }
  return cluster;
}

uint64_t usable_on(const Backend& backend, const EngineOptions& options, const Control& control) {
  const bool gpu = backend.info().kind == "cuda";
  DeviceMemory memory = backend.memory();
  if (gpu && control.size() > 1) {
    memory.free -= std::min({memory.free, memory.total / 50, kMostForGroups});
  }
  return usable_bytes(memory.free, memory.total, gpu, options.gpu_memory_utilization);
}

DeviceSpeed speed_of(const EngineOptions& options, const ProbeLoad& load, uint64_t free_memory,
                     Backend& backend, Control& control) {
  const size_t bytes = std::min(load.weight_bytes, free_memory / 2);
  if (backend.info().kind == "cuda") {
    // A kernel's first run may load it.
    const auto excused = control.progress().excused(kDriverStartSeconds);
    return probe_device(backend, control, load.type, bytes);
  }
  // One of its own, as a CPU backend frees no weights until it ends.
  const int threads = options.threads.value_or(share_cpus(control, true).threads);
  return probe_device(*open_backend(false, load.type, threads, control), control, load.stored,
                      bytes);
}

}  // namespace

Cluster survey_memory(const EngineOptions& options, const Backend& backend, Control& control) {
  return coarsened(
      gather(options, backend.info(), usable_on(backend, options, control), {}, control));
}

Cluster survey(const EngineOptions& options, const ProbeLoad& load, Backend& backend,
               Control& control, const Reporter& reporter) {
  const uint64_t memory = usable_on(backend, options, control);
  const auto neighbours = std::ranges::count(control.hosts(), control.host(control.rank()));
  const uint64_t free_memory = std::min(memory / neighbours, options.memory_limit.value_or(memory));
  const DeviceSpeed speed = speed_of(options, load, free_memory, backend, control);
  Cluster cluster = gather(options, backend.info(), memory, speed, control);

  // NCCL's warnings explain a slow link, and the chosen layout may never cross it to give them.
  const auto warn = [&](LogLevel level, std::string_view line) {
    if (level >= LogLevel::kWarning) reporter.log(level, "{}", line);
  };
  const CommunicatorMaker join = communicator_maker(backend, control, load.type, {warn});
  for (const MeasuredLink& one :
       probe_links(backend, control, join, load.type, HostPairs::kNeighbours)) {
    if (control.rank() == 0) {
      reporter.log(LogLevel::kDebug, "the link from {} to {} has {}", one.first_host,
                   one.second_host, describe(one.link));
    }
    Link& worst = one.first_host == one.second_host ? cluster.within_host : cluster.between_hosts;
    worst = worst.rate == 0
                ? one.link
                : Link{std::max(worst.latency, one.link.latency),
                       std::min(worst.rate, one.link.rate), std::min(worst.burst, one.link.burst)};
  }
  return coarsened(std::move(cluster));
}

}  // namespace tandem
