#include "worker/step_graphs.hpp"

#include <algorithm>
#include <bit>

namespace tandem {
namespace {

/// A larger step takes so long that its launches cost nothing.
constexpr size_t kMaxGraphRows = 512;

}  // namespace

std::optional<int32_t> bucket_for(const StepPlan& plan, const SchedulerLimits& limits) {
  const auto decodes = [](const SequenceStep& step) {
    return step.tokens.size() == 1 && step.logit_rows == 1;
  };
  std::vector<size_t> lane_rows(limits.lanes);
  for (const SequenceStep& step : plan.sequences) ++lane_rows[step.lane];
  const size_t rows = std::ranges::max(lane_rows);
  if (rows > kMaxGraphRows || !std::ranges::all_of(plan.sequences, decodes)) return std::nullopt;
  const auto power = static_cast<int64_t>(std::bit_ceil(rows));
  const int64_t bucket = rows <= 8 ? power : round_up(rows, std::max<int64_t>(power / 8, 8));
  return std::min({static_cast<int32_t>(bucket), limits.sequences, limits.step_tokens});
}

void StepGraphs::run(StepKind kind, const std::function<void()>& enqueue) {
  const auto [entry, is_new] = graphs_.try_emplace({kind.bucket, kind.whole_rows, kind.leg});
  if (is_new) return enqueue();
  std::unique_ptr<Graph>& graph = entry->second;
  if (graph == nullptr) graph = backend_.capture(enqueue);
  graph->replay();
  ++replays_;
}

}  // namespace tandem
