#include "runtime/memory_plan.hpp"

#include <algorithm>
#include <limits>

#include "planner/advice.hpp"
#include "util/host_limits.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

constexpr size_t kIdleHostBytes = 1024 * kMiB;
constexpr int64_t kMaxPages = std::numeric_limits<int32_t>::max() / kPageTokens;

int64_t least_of_all(int64_t mine, Control& control) {
  for (const std::string& theirs : control.all_gather(std::to_string(mine))) {
    mine = std::min<int64_t>(mine, std::stoll(theirs));
  }
  return mine;
}

size_t free_memory_on(const Backend& backend, bool idle, const EngineOptions& options,
                      Control& control) {
  const DeviceInfo device = backend.info();
  const DeviceMemory memory = backend.memory();
  const auto devices =
      control.all_gather(idle ? "" : control.host(control.rank()) + " " + device.id);
  if (idle) return std::numeric_limits<int64_t>::max();
  const auto sharers = std::ranges::count(devices, devices[control.rank()]);
  const uint64_t usable = usable_bytes(memory.free, memory.total, device.kind == "cuda",
                                       options.gpu_memory_utilization);
  const size_t share = usable / sharers;
  return std::min<size_t>(device.kind == "cuda" ? share : std::min(share, mappable_bytes()),
                          options.memory_limit.value_or(std::numeric_limits<uint64_t>::max()));
}

void deal_out_states(const Footprint& footprint, size_t free_memory, Control& control,
                     const Reporter& reporter, SchedulerLimits& limits) {
  const int64_t states = least_of_all(footprint.more_states_in(free_memory), control);
  limits.snapshots = static_cast<int32_t>(least_of_all(footprint.snapshots_among(states), control));
  const auto sequences = static_cast<int32_t>(1 + states - limits.snapshots);
  if (sequences >= limits.sequences) return;
  limits.sequences = sequences;
  if (control.rank() != 0) return;
  reporter.log(LogLevel::kInfo, "memory holds the recurrent state of {} at once; others will wait",
               counted(int64_t{sequences} * limits.dp_groups, "sequence"));
}

}  // namespace

SchedulerLimits plan_memory(const EngineOptions& options, const Deployment& deployment,
                            const Layout& layout, const Backend& backend, Weights& weights,
                            const std::string& remedy, Control& control, const Reporter& reporter) {
  const size_t free_memory =
      free_memory_on(backend, layout.coords[control.rank()].idle(), options, control);
  const Footprint footprint =
      footprint_of(deployment, layout, control.rank(), weights.cost(deployment.types));
  control.together([&] {
    const MemoryNeed need = footprint.need_for(deployment.least_context);
    if (need.total() <= free_memory) return;
    refuse_for_memory({need, free_memory}, deployment.gpu, options.memory_limit == free_memory,
                      remedy);
  });
  const int64_t context = least_of_all(
      std::min(footprint.longest_context_in(free_memory), deployment.context), control);
  if (context < deployment.context && control.rank() == 0) {
    reporter.log(LogLevel::kWarning, "memory holds a context of {} tokens, of the model's {}",
                 context, deployment.context);
  }
  SchedulerLimits limits = limits_of(deployment, layout.parallelism);
  limits.context = static_cast<int32_t>(context);
  if (limits.recurrent) deal_out_states(footprint, free_memory, control, reporter, limits);

  const int64_t context_pages = ceil_div(context, kPageTokens);
  const size_t spare = free_memory - footprint.need_for(context).total() -
                       (limits.sequences - 1 + limits.snapshots) * footprint.state_bytes;
  int64_t pages = std::min(limits.sequences * context_pages, std::max(context_pages, kMaxPages));
  if (footprint.page.cache > 0) {
    pages = std::min<int64_t>(pages, context_pages + spare / footprint.page.cache);
  }
  pages = least_of_all(pages, control);
  limits.pages = static_cast<int32_t>(pages);
  if (options.enable_prefix_caching) {
    // A GPU's pool is set aside anyway, but on the CPU each page kept is memory taken from others.
    const int64_t cheap = kIdleHostBytes / std::max<size_t>(footprint.page.cache, 1);
    limits.idle_pages = static_cast<int32_t>(
        deployment.gpu ? pages : std::min(pages, std::max(cheap, context_pages)));
  }
  return limits;
}

}  // namespace tandem
