#include "worker/step_graphs.hpp"

#include <algorithm>
#include <bit>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

/// A larger step takes so long that its launches cost nothing.
constexpr int32_t kMaxGraphRows = 512;
/// The budget is half of what the KV cache has left free, up to this.
constexpr size_t kMostGraphBytes = 1024 * kMiB;

/// The size that `rows` are padded to, which is at most `most` unless they are more.
int32_t padded(int32_t rows, int32_t most) {
  if (rows == 0) return 0;
  const int64_t power = std::bit_ceil(static_cast<uint32_t>(rows));
  const int64_t bucket = rows <= 8 ? power : round_up(rows, std::max<int64_t>(power / 8, 8));
  return std::max(std::min(static_cast<int32_t>(bucket), most), rows);
}

}  // namespace

Bucket bucket_of(std::span<const BatchEntry> entries, BatchRole role,
                 const SchedulerLimits& limits) {
  const bool target = role == BatchRole::kTarget;
  std::vector<Bucket> counts(limits.dp_groups);
  for (const BatchEntry& entry : entries) {
    const auto rows = static_cast<int32_t>(entry.tokens.size());
    const auto logit_rows = static_cast<int32_t>(entry.targets.size());
    if (rows > 1 + kMaxDraftTokens || (target && logit_rows < rows)) return {};
    counts[entry.dp_group].rows += rows;
    counts[entry.dp_group].logit_rows += logit_rows;
  }
  const int32_t share = limits.step_tokens / limits.dp_groups;  // as every DP group is padded
  const int32_t sequences = std::min(limits.sequences, share);
  const int32_t most = std::min(sequences * (1 + limits.drafts.most), share);
  const int32_t logit_rows = padded(std::ranges::max(counts, {}, &Bucket::logit_rows).logit_rows,
                                    target ? most : sequences);
  int32_t rows = 0;
  for (const Bucket own : counts) rows = std::max(rows, own.rows + logit_rows - own.logit_rows);
  if (rows > std::min(kMaxGraphRows, share)) return {};
  return {padded(rows, most), logit_rows};
}

bool StepGraphs::run(StepKind kind, const std::function<void()>& enqueue) {
  if (kind.bucket.rows == 0) {
    enqueue();
    return true;
  }
  const auto [entry, is_new] = graphs_.try_emplace(kind);
  std::unique_ptr<Graph>& graph = entry->second;
  const bool captures = !is_new && graph == nullptr && capturing_;
  if (captures) graph = capture(enqueue);
  graph != nullptr ? graph->replay() : enqueue();
  if (graph != nullptr) ++replays_;
  return !is_new && !captures;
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
