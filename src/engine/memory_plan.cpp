#include "engine/memory_plan.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "base/units.hpp"

namespace tandem {
namespace {

/// The rest is left for the libraries' own allocations and for the system.
constexpr double kUsableShare = 0.95;
constexpr size_t kIdleHostBytes = 1024 * kMiB;

size_t room_on(const Backend& backend, const EngineOptions& options, Control& control) {
  const DeviceInfo device = backend.info();
  const DeviceMemory memory = backend.memory();
  const auto devices = control.all_gather(control.host(control.rank()) + " " + device.id);
  const auto sharers = std::ranges::count(devices, devices[control.rank()]);
  double room = static_cast<double>(memory.free) * kUsableShare;
  if (device.kind == "cuda") {
    room = std::min(room, static_cast<double>(memory.total) * options.gpu_memory_utilization);
  }
  return std::min<size_t>(static_cast<size_t>(room) / sharers,
                          options.memory_limit.value_or(std::numeric_limits<uint64_t>::max()));
}

}  // namespace

SchedulerLimits plan_memory(const EngineOptions& options, const RankParts& parts,
                            size_t weight_bytes, int64_t model_context, Control& control,
                            const Reporter& reporter) {
  const bool on_gpu = parts.backend.info().kind == "cuda";
  SchedulerLimits limits{
      .sequences = options.max_num_seqs,
      .step_tokens = options.max_num_batched_tokens.value_or(on_gpu ? 2048 : 512),
      .context = options.max_model_len.value_or(static_cast<int>(model_context))};
  const int64_t context_pages = ceil_div(limits.context, kPageTokens);
  const size_t room = room_on(parts.backend, options, control);

  int64_t pages = std::min<int64_t>(limits.sequences * context_pages,
                                    std::numeric_limits<int32_t>::max() / kPageTokens);
  control.together([&] {
    const size_t workspace = Worker::workspace_bytes(parts, limits);
    const size_t least_cache = (options.max_model_len ? context_pages : 1) * parts.page_bytes();
    const size_t need = weight_bytes + workspace + least_cache;
    if (need > room) {
      refuse(
          "the model needs {} of {} memory a rank ({} of weights, {} of workspace, {} of cache) "
          "and has {}; add hosts, lower --max-model-len or --max-num-seqs, or raise any "
          "--memory-limit",
          format_bytes(need), on_gpu ? "GPU" : "host", format_bytes(weight_bytes),
          format_bytes(workspace), format_bytes(least_cache), format_bytes(room));
    }
    if (parts.page_bytes() > 0) {
      pages = std::min<int64_t>(pages, (room - weight_bytes - workspace) / parts.page_bytes());
    }
  });
  for (const std::string& theirs : control.all_gather(std::to_string(pages))) {
    pages = std::min<int64_t>(pages, std::stoll(theirs));
  }
  limits.pages = static_cast<int32_t>(pages);
  if (options.enable_prefix_caching) {
    // A GPU's pool is set aside anyway, but on the CPU each page kept is memory taken from others.
    const int64_t cheap = kIdleHostBytes / std::max<size_t>(parts.page_bytes(), 1);
    limits.idle_pages =
        static_cast<int32_t>(on_gpu ? pages : std::min(pages, std::max(cheap, context_pages)));
  }
  if (pages < context_pages) {
    limits.context = limits.pages * kPageTokens;
    if (control.rank() == 0) {
      reporter.log(LogLevel::kWarning, "memory holds a context of {} tokens, of the model's {}",
                   limits.context, model_context);
    }
  }
  return limits;
}

}  // namespace tandem
