#include "engine/memory_plan.hpp"

#include <algorithm>
#include <limits>

#include "base/units.hpp"
#include "layout/advice.hpp"
#include "layout/stages.hpp"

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

size_t room_on(const Backend& backend, bool idle, const EngineOptions& options, Control& control) {
  const DeviceInfo device = backend.info();
  const DeviceMemory memory = backend.memory();
  const auto devices =
      control.all_gather(idle ? "" : control.host(control.rank()) + " " + device.id);
  if (idle) return std::numeric_limits<int64_t>::max();
  const auto sharers = std::ranges::count(devices, devices[control.rank()]);
  const uint64_t usable = usable_bytes(memory.free, memory.total, device.kind == "cuda",
                                       options.gpu_memory_utilization);
  return std::min<size_t>(usable / sharers,
                          options.memory_limit.value_or(std::numeric_limits<uint64_t>::max()));
}

}  // namespace

SchedulerLimits plan_memory(const EngineOptions& options, const RankParts& parts,
                            const Weights& weights, int64_t model_context,
                            const std::string& remedy, Control& control, const Reporter& reporter) {
  const bool on_gpu = parts.backend.info().kind == "cuda";
  const Parallelism& parallelism = parts.layout.parallelism;
  const auto for_lane = [&](int total) {
    return static_cast<int32_t>(ceil_div(total, parallelism.lanes()));
  };
  const int32_t step_tokens = for_lane(step_tokens_of(options, on_gpu));
  SchedulerLimits limits{.sequences = for_lane(options.max_num_seqs),
                         .step_tokens = step_tokens,
                         .context = options.max_model_len.value_or(static_cast<int>(model_context)),
                         .stages = parallelism.pipeline,
                         .least_chunk = least_chunk_of(parts.shape, on_gpu, step_tokens),
                         .lanes = parallelism.lanes(),
                         .draft_tokens = draft_tokens_of(options)};
  const size_t room =
      room_on(parts.backend, parts.layout.seats[control.rank()].idle(), options, control);
  const size_t weight_bytes = weights.bytes_on(parts.backend);
  const size_t reserved = parts.backend.reserved_bytes(weights.op_limits(max_rows(limits)));
  const auto need_for = [&](int64_t context) {
    SchedulerLimits tried = limits;
    tried.context = static_cast<int32_t>(context);
    return MemoryNeed{weight_bytes, reserved + Worker::workspace_bytes(parts, tried),
                      ceil_div(context, kPageTokens) * parts.page_bytes()};
  };

  int64_t context = options.max_model_len.value_or(std::min(limits.context, kPageTokens));
  control.together([&] {
    const MemoryNeed need = need_for(context);
    if (need.total() > room) refuse_for_memory({need, room}, on_gpu, remedy);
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
