#include "worker/step_graphs.hpp"

#include <algorithm>
#include <bit>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

/// A larger step takes so long that its launches cost nothing.
constexpr size_t kMaxGraphRows = 512;
/// Each batch of longer queries needs a graph of its own.
constexpr size_t kMaxUnpaddedRows = 32;
/// The budget is half of what the KV cache has left free, up to this.
constexpr size_t kMostGraphBytes = 1024 * kMiB;

}  // namespace

StepKind kind_of(const StepPlan& plan, const SchedulerLimits& limits) {
  const auto length = static_cast<int32_t>(plan.sequences.front().tokens.size());
  const auto alike = [&](const SequenceStep& step) {
    return std::ssize(step.tokens) == length && step.logit_rows == length;
  };
  std::vector<size_t> dp_rows(limits.dp_groups);
  for (const SequenceStep& step : plan.sequences) ++dp_rows[step.dp_group];
  const size_t rows = std::ranges::max(dp_rows);
  if (rows > kMaxGraphRows || !std::ranges::all_of(plan.sequences, alike)) return {};
  if (length > 1) {
    const bool few = limits.dp_groups == 1 && rows * length <= kMaxUnpaddedRows;
    return few ? StepKind{static_cast<int32_t>(rows), length} : StepKind{};
  }
  const auto power = static_cast<int64_t>(std::bit_ceil(rows));
  const int64_t bucket = rows <= 8 ? power : round_up(rows, std::max<int64_t>(power / 8, 8));
  return {std::min({static_cast<int32_t>(bucket), limits.sequences, limits.step_tokens})};
}

void StepGraphs::run(StepKind kind, const std::function<void()>& enqueue) {
  const auto [entry, is_new] = graphs_.try_emplace(kind);
  std::unique_ptr<Graph>& graph = entry->second;
  if (!is_new && graph == nullptr && capturing_) graph = capture(enqueue);
  if (graph == nullptr) return enqueue();
  graph->replay();
  ++replays_;
}

std::unique_ptr<Graph> StepGraphs::capture(const std::function<void()>& enqueue) {
  const ProfilerRange range(backend_, "capture");
  const size_t free = backend_.memory().free;
  if (!budget_) budget_ = std::min(free / 2, kMostGraphBytes);
  std::unique_ptr<Graph> graph;
  std::string problem = fmt::format("graphs have used up their {}", format_bytes(*budget_));
  Outcome own = Outcome::kDropped;
  try {
    graph = backend_.capture(enqueue);
    const size_t cost = free - std::min(free, backend_.memory().free);
    spent_ += cost;
    if (spent_ <= *budget_)
      own = spent_ + cost <= *budget_ ? Outcome::kKept : Outcome::kKeptAsTheLast;
  } catch (const Error& error) {
    control_.check();
    const std::string_view message = error.what();
    problem = message.substr(0, message.find(';'));
  }

  const std::vector<Outcome> outcomes = control_.gather_among(group_, own);
  const auto worst = std::ranges::min_element(outcomes);
  capturing_ = *worst == Outcome::kKept;
  if (!capturing_ && group_[worst - outcomes.begin()] == control_.rank()) {
    reporter_.log(LogLevel::kWarning,
                  "{}, so batch sizes that have no CUDA graph yet run without one, and more "
                  "slowly; to leave graphs more memory, lower --gpu-memory-utilization",
                  problem);
  }
  return *worst == Outcome::kDropped ? nullptr : std::move(graph);
}

}  // namespace tandem
