#include "planner/suggestions.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace tandem {
namespace {

constexpr double kLeastSuggestedGain = 1.1;
/// As SmolLM2-135M is of the 1.7B, and about as Qwen2.5-0.5B is of the 7B.
constexpr double kDraftModelShare = 1.0 / 12;
/// Such a model is narrow, but nearly as deep.
constexpr double kDraftModelDepth = 0.8;

Deployment with_a_draft_model(Deployment deployment) {
  const ShardCost whole = deployment.model->cost_of(draft_shard(deployment.shape, INT64_MAX));
  DraftModelCost draft{deployment.shape};
  draft.cost.add(whole, kDraftModelShare);
  draft.cost.launches = kDraftModelDepth * whole.launches;
  deployment.draft_model = std::move(draft);
  deployment.drafts = {.source = Speculation::kDraftModel, .most = kMaxDraftTokens};
  return deployment;
}

}  // namespace

std::string Suggestion::text() const {
  return fmt::format("{} would be a predicted {:.1f} times as fast, as {} ({})", option, gain,
                     parallelism.flags(), condition);
}

std::vector<Suggestion> what_would_help(const Candidate& chosen, bool keep_layout,
                                        const Cluster& cluster, const Deployment& deployment,
                                        const Workload& workload, Goal goal) {
  std::vector<Suggestion> suggestions;
  const auto consider = [&](const char* option, const char* condition, Deployment changed) {
    changed.least_context = deployment.least_context;
    changed.preferred_context = deployment.preferred_context;
    std::vector<Candidate> candidates;
    if (!keep_layout) {
      candidates = candidates_for(cluster, changed, workload);
    } else if (const Fit fit = fit_into(cluster, changed, chosen.parallelism()); fit.fits) {
      candidates = {{fit, predict(cluster, changed, fit, workload)}};
    }
    if (candidates.empty()) return;
    const Candidate& best = best_of(candidates, changed, goal);
    const double gain = chosen.cost(goal).total() / best.cost(goal).total();
    if (gain >= kLeastSuggestedGain)
      suggestions.push_back({option, condition, best.parallelism(), gain});
  };
  if (deployment.with_mtp) {
    consider("--speculate mtp", "if 8 in 10 drafts are right", deployment.with_mtp());
  } else if (!deployment.drafts.on()) {
    consider("--speculate MODEL", "if a model a twelfth the size guesses 7 in 10 tokens",
             with_a_draft_model(deployment));
  }
  if (deployment.in_four_bits) {
    Deployment small = deployment.in_four_bits();
    small.draft_model = deployment.draft_model;
    consider("--quantization int4", "answers change", std::move(small));
  }
  // The CPU's attention is bound by arithmetic, and a draft model's cost would have to be redone.
  if (deployment.with_float8_cache && deployment.gpu && !deployment.draft_model) {
    consider("--kv-cache-dtype fp8", "answers change slightly", deployment.with_float8_cache());
  }
  const std::vector<std::string> hosts = cluster.hosts();
  if (!deployment.types.int8_wire && std::ranges::count(hosts, hosts[0]) < std::ssize(hosts)) {
    Deployment narrow = deployment;
    narrow.types.int8_wire = true;
    consider("--wire-dtype int8", "answers change slightly", std::move(narrow));
  }
  std::ranges::stable_sort(suggestions, std::greater(), &Suggestion::gain);
  return suggestions;
}

}  // namespace tandem
