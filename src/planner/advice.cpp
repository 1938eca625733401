#include "planner/advice.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "core/batch.hpp"
#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

constexpr size_t kMostSuggested = 3;
constexpr int kMostRanksTried = 256;

class Reasoner {
 public:
  Reasoner(const Candidate& chosen, const std::vector<Candidate>& candidates,
           const Cluster& cluster, Goal goal)
      : chosen_(chosen), candidates_(candidates), cluster_(cluster), goal_(goal) {}

  std::string figure(const Candidate& one) const {
    const double seconds = one.cost(goal_).total();
    return goal_ == Goal::kLatency ? format_estimate(seconds) + " s"
                                   : format_estimate(1 / seconds) + " tokens/s";
  }

  std::string why_not_more_hosts() const {
    const int hosts = cluster_.hosts_used_by(chosen_.fit.layout);
    const auto wider = [&](const Candidate& one) {
      return cluster_.hosts_used_by(one.fit.layout) > hosts;
    };
    const Candidate* rival = fastest(wider);
    if (rival == nullptr) return "";
    std::string text = fmt::format(
        ", and {} machine would not help over a link of {}: the best that uses one is {}",
        hosts == 1 ? "a second" : "another", describe(cluster_.between_hosts), outcome(*rival));
    const Candidate* sharing = fastest([&](const Candidate& one) {
      return wider(one) && one.parallelism().tensor == one.parallelism().ranks();
    });
    if (sharing == nullptr) return text;
    const Cost& cost = sharing->cost(goal_);
    return text +
           fmt::format(", {} would spend {:.0f}% of its time on the network",
                       sharing == rival ? "which" : "while " + sharing->parallelism().flags(),
                       100 * cost.network / cost.total());
  }

  std::string why_not_more_ranks() const {
    const Candidate* rival = fastest([&](const Candidate& one) {
      return one.parallelism().ranks() > chosen_.parallelism().ranks();
    });
    if (rival == nullptr) return ", and no layout with more ranks fits in their memory";
    const bool inherits = std::ranges::count(cluster_.ranks, cluster_.ranks.front().speed_pool,
                                             &ClusterRank::speed_pool) > 1;
    return fmt::format(", and more ranks would {}: the best with more is {}",
                       !inherits      ? "not help"
                       : cluster_.gpu ? "only share a GPU"
                                      : "only share the same cores",
                       outcome(*rival));
  }

  std::string against_the_others() const {
    const Candidate& first = candidates_.front();
    const bool one_fits = first.parallelism().ranks() == 1;
    const Candidate* next = fastest(
        [&](const Candidate& one) { return &one != &chosen_ && one.parallelism().ranks() > 1; });
    std::string text =
        !one_fits ? ", where one rank cannot hold the model"
        : first.fit.context < chosen_.fit.context
            ? fmt::format(", against {} on one rank with a context of only {} tokens",
                          figure(first), first.fit.context)
            : fmt::format(", against {} on one rank", figure(first));
    return next == nullptr ? text
                           : fmt::format("{}; the nearest rival is {}", text, outcome(*next));
  }

 private:
  /// Null if none is `wanted`.
  const Candidate* fastest(const std::function<bool(const Candidate&)>& wanted) const {
    const Candidate* best = nullptr;
    for (const Candidate& one : candidates_) {
      // For one request, a further replica is only an idle rank by another name.
      if (!wanted(one) || (goal_ == Goal::kLatency && one.parallelism().replicas() > 1)) continue;
      if (best == nullptr || one.cost(goal_).total() < best->cost(goal_).total()) best = &one;
    }
    return best;
  }

  std::string outcome(const Candidate& one) const {
    const bool cramped = one.fit.context < chosen_.fit.context;
    const std::string text = fmt::format("{} at {}", one.parallelism().flags(), figure(one));
    if (cramped) return fmt::format("{} with a context of {} tokens", text, one.fit.context);
    const bool faster = one.cost(goal_).total() < chosen_.cost(goal_).total();
    return faster ? text + ", a gain too small to count" : text;
  }

  const Candidate& chosen_;
  const std::vector<Candidate>& candidates_;
  const Cluster& cluster_;
  Goal goal_;
};

/// The layouts of all the cluster's ranks that fit, the widest groups first.
std::vector<std::string> flags_that_fit(const Cluster& cluster, const Deployment& deployment) {
  std::vector<std::string> flags;
  for (const Parallelism& way : parallelisms_for(deployment.shape, cluster.size())) {
    if (flags.size() < kMostSuggested && fit_into(cluster, deployment, way).fits) {
      flags.push_back(fmt::format("\"{}\"", way.flags()));
    }
  }
  return flags;
}

/// It names no layout, as the best one depends on links that do not exist yet.
std::string ranks_that_would_fit(const Deployment& deployment, uint64_t free_memory, int present) {
  Cluster grown{.gpu = deployment.gpu};
  const auto grow_to = [&](int ranks) {
    while (grown.size() < ranks)
      grown.ranks.push_back({.memory_pool = grown.size(), .memory = free_memory});
  };
  const auto weights = static_cast<double>(model_bytes(deployment));
  const double fewest = std::ceil(weights / std::max(static_cast<double>(free_memory), 1.0));
  double fullness = INFINITY;
  std::pair<int, double> earlier;  // ranks, and their least fullness
  int tried = kMostRanksTried;
  for (int ranks = std::max<int>(std::min<double>(fewest, kMostRanksTried + 1), present + 1);
       ranks <= kMostRanksTried;
       ranks = ranks < 16 ? ranks + 1 : static_cast<int>(round_up(ranks + ranks / 4, 8))) {
    grow_to(ranks);
    for (const Parallelism& way : parallelisms_for(deployment.shape, ranks)) {
      if (way.replicas() > 1) continue;
      const Fit fit = fit_into(grown, deployment, way);
      fullness = std::min(fullness, fit.fullest().fullness());
      if (!fit.fits) continue;
      return fmt::format(
          "{} ranks with this much free memory each would hold it, with no layout flags", ranks);
    }
    if (ranks < 2 * earlier.first) continue;
    // All further doublings together save about what the last one did.
    if (earlier.first > 0 && fullness - 2 * (earlier.second - fullness) > 1) {
      tried = ranks;
      break;
    }
    earlier = {ranks, fullness};
  }
  return fmt::format("even {} such ranks would not hold it, so use larger ones",
                     std::max(tried, present));
}

}  // namespace

std::string reason_for(const Candidate& chosen, const std::vector<Candidate>& candidates,
                       const Cluster& cluster, const Workload& workload, Goal goal) {
  const Reasoner reasoner(chosen, candidates, cluster, goal);
  const bool latency = goal == Goal::kLatency;
  const int idle = cluster.size() - chosen.parallelism().ranks();
  std::string text = fmt::format("chose {} for {}", chosen.parallelism().flags(),
                                 latency ? "latency" : "throughput");
  if (!chosen.fit.ratios.empty()) text += ", with shard sizes that follow each rank's memory";
  if (idle > 0) text += fmt::format(", leaving {} of {} ranks idle", idle, cluster.size());
  text += fmt::format(": a predicted {} ", reasoner.figure(chosen));
  text += latency
              ? fmt::format("for {} tokens in and {} out", workload.input_len, workload.output_len)
              : fmt::format("with {} requests at once", chosen.prediction.concurrency);
  if (cluster.size() == 1) return text;
  if (idle == 0) return text + reasoner.against_the_others();
  const std::string hosts = reasoner.why_not_more_hosts();
  return text + (hosts.empty() ? reasoner.why_not_more_ranks() : hosts);
}

std::string what_would_fit(const Fit& refused, const Cluster& cluster,
                           const Deployment& deployment) {
  const std::vector<std::string> flags = flags_that_fit(cluster, deployment);
  std::string text = flags.empty() ? ranks_that_would_fit(deployment, refused.fullest().free_memory,
                                                          cluster.size())
                                   : fmt::format("{} would fit", fmt::join(flags, " or "));
  if (flags.empty() && deployment.in_four_bits) {
    Deployment small = deployment.in_four_bits();
    small.least_context = deployment.least_context;
    small.draft_model = deployment.draft_model;
    if (!flags_that_fit(cluster, small).empty()) {
      text += fmt::format("; --quantization int4 would fit as it is, with {} of weights in all",
                          format_bytes(model_bytes(small)));
    }
  }
  if (refused.context < kPageTokens) return text;
  return fmt::format("a context of {0} tokens would fit as it is, with --max-model-len {0}; {1}",
                     refused.context, text);
}

void refuse_for_memory(const RankMemory& memory, bool gpu, bool limited,
                       const std::string& remedy) {
  const MemoryNeed& need = memory.need;
  // Most of the workspace shrinks with the step.
  const bool smaller_steps = need.total() - need.workspace / 2 <= memory.free_memory;
  refuse(
      "the model needs {} of {} memory a rank ({} of weights, {} of workspace, {} of cache) and "
      "has {}{}; {}{}",
      format_bytes(need.total()), gpu ? "GPU" : "host", format_bytes(need.weights),
      format_bytes(need.workspace), format_bytes(need.cache), format_bytes(memory.free_memory),
      limited ? " under --memory-limit" : "", remedy.empty() ? "add hosts" : remedy,
      smaller_steps ? "; or lower --max-num-seqs and --max-num-batched-tokens" : "");
}

}  // namespace tandem
