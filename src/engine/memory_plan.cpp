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
constexpr int64_t kMaxPages = std::numeric_limits<int32_t>::max() / kPageTokens;

struct Need {
  size_t weights;
  size_t workspace;
  size_t cache;

  size_t total() const { return weights + workspace + cache; }
};

int64_t least_of_all(int64_t mine, Control& control) {
  for (const std::string& theirs : control.all_gather(std::to_string(mine))) {
    mine = std::min<int64_t>(mine, std::stoll(theirs));
  }
  return mine;
}

size_t room_on(const Backend& backend, bool idle, const EngineOptions& options, Control& control) {
  const DeviceInfo device = backend.info();
  const DeviceMemory memory = backend.memory();
  const auto devices =
      control.all_gather(idle ? "" : control.host(control.rank()) + " " + device.id);
  if (idle) return std::numeric_limits<int64_t>::max();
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
                            const Weights& weights, int64_t model_context, Control& control,
                            const Reporter& reporter) {
  const bool on_gpu = parts.backend.info().kind == "cuda";
  const Parallelism& parallelism = parts.layout.parallelism;
  const auto for_lane = [&](int total) {
    return static_cast<int32_t>(ceil_div(total, parallelism.lanes()));
  };
  SchedulerLimits limits{
      .sequences = for_lane(options.max_num_seqs),
      .step_tokens = for_lane(options.max_num_batched_tokens.value_or(on_gpu ? 2048 : 512)),
      .context = options.max_model_len.value_or(static_cast<int>(model_context)),
      .stages = parallelism.pipeline,
      .lanes = parallelism.lanes()};
  const size_t room =
      room_on(parts.backend, parts.layout.seats[control.rank()].idle(), options, control);
  const size_t weight_bytes = weights.bytes_on(parts.backend);
  const size_t reserved = parts.backend.reserved_bytes(weights.op_limits(max_rows(limits)));
  const auto need_for = [&](int64_t context) {
    SchedulerLimits tried = limits;
    tried.context = static_cast<int32_t>(context);
    return Need{weight_bytes, reserved + Worker::workspace_bytes(parts, tried),
                ceil_div(context, kPageTokens) * parts.page_bytes()};
  };

  int64_t context = options.max_model_len.value_or(std::min(limits.context, kPageTokens));
  control.together([&] {
    const Need need = need_for(context);
    if (need.total() <= room) return;
    refuse(
        "the model needs {} of {} memory a rank ({} of weights, {} of workspace, {} of cache) "
        "and has {}; add hosts, lower --max-model-len or --max-num-seqs, or raise any "
        "--memory-limit",
        format_bytes(need.total()), on_gpu ? "GPU" : "host", format_bytes(need.weights),
        format_bytes(need.workspace), format_bytes(need.cache), format_bytes(room));
  });
  // The workspace grows with the context too, so the longest that fits is searched for.
  for (int64_t step = int64_t{1} << 31; step >= kPageTokens; step /= 2) {
    const int64_t longer = std::min<int64_t>(context + step, limits.context);
    if (need_for(longer).total() <= room) context = longer;
  }
  context = least_of_all(context, control);
  if (context < limits.context && control.rank() == 0) {
    reporter.log(LogLevel::kWarning, "memory holds a context of {} tokens, of the model's {}",
                 context, model_context);
  }
  limits.context = static_cast<int32_t>(context);

  const int64_t context_pages = ceil_div(context, kPageTokens);
  const size_t spare = room - need_for(context).total();
  int64_t pages = std::min(limits.sequences * context_pages, std::max(context_pages, kMaxPages));
  if (parts.page_bytes() > 0) {
    pages = std::min<int64_t>(pages, context_pages + spare / parts.page_bytes());
  }
  pages = least_of_all(pages, control);
  limits.pages = static_cast<int32_t>(pages);
  if (options.enable_prefix_caching) {
    // A GPU's pool is set aside anyway, but on the CPU each page kept is memory taken from others.
    const int64_t cheap = kIdleHostBytes / std::max<size_t>(parts.page_bytes(), 1);
    limits.idle_pages =
        static_cast<int32_t>(on_gpu ? pages : std::min(pages, std::max(cheap, context_pages)));
  }
  return limits;
}

}  // namespace tandem
