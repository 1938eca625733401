#include "runtime/layout_choice.hpp"

#include "planner/advice.hpp"
#include "planner/suggestions.hpp"
#include "runtime/survey.hpp"
#include "util/wire.hpp"

namespace tandem {
namespace {

struct Decision {
  Fit fit;
  std::string reason;
  std::string suggestion;
};

Decision obey(const Parallelism& asked, const Cluster& cluster, const Deployment& deployment) {
  Fit fit = fit_into(cluster, deployment, asked);
  const char* reason = fit.ratios.empty()
                           ? ""
                           : "shard sizes follow each rank's memory, as equal ones would fit worse";
  return {std::move(fit), reason};
}

Decision decide(Goal goal, const Cluster& cluster, const Deployment& deployment,
                const Workload& workload) {
  const std::vector<Candidate> candidates = candidates_for(cluster, deployment, workload);
  if (candidates.empty()) return {nearest_fit(cluster, deployment), ""};
  const Candidate& best = best_of(candidates, deployment, goal);
  Decision decision{best.fit, reason_for(best, candidates, cluster, workload, goal)};
  if (best.parallelism().ranks() == cluster.size()) return decision;
  for (const Suggestion& one : what_would_help(best, false, cluster, deployment, workload, goal)) {
    if (one.parallelism.ranks() <= best.parallelism().ranks()) continue;
    decision.suggestion = one.text();
    break;
  }
  return decision;
}

}  // namespace

ParallelismRequest parallelism_request(const EngineOptions& options) {
  return {options.tensor_parallel_size, options.pipeline_parallel_size, options.data_parallel_size,
          options.enable_expert_parallel, options.enable_dp_attention};
}

LayoutChoice choose_layout(const EngineOptions& options, Deployment deployment,
                           const Workload& expected, DType stored, Backend& backend,
                           Control& control, const Reporter& reporter) {
  const ParallelismRequest request = parallelism_request(options);
  const bool open = request.empty() && control.size() > 1;
  const Cluster cluster =
      open ? survey(options, probe_load_of(deployment, stored), backend, control, reporter)
           : survey_memory(options, backend, control);

  // Rank 0 decides for all, as two kinds of processor may round differently.
  LayoutChoice choice;
  std::string message;
  control.together([&] {
    if (control.rank() != 0) return;
    const auto excused = control.progress().excused();  // a search that finds nothing is long
    const Workload workload = within_context(expected, deployment);
    deployment.preferred_context =
        std::max(deployment.preferred_context, workload.input_len + workload.output_len);
    const Decision decision =
        open ? decide(options.optimize_for, cluster, deployment, workload)
             : obey(complete(request, deployment.shape, control.size()), cluster, deployment);
    const Fit& fit = decision.fit;
    if (fit.fits) choice.reason = decision.reason;
    choice.suggestion = decision.suggestion;
    WireWriter wire(message);
    wire.values(fit.layout.parallelism);
    wire.lists(fit.ratios, fit.fits ? std::string() : what_would_fit(fit, cluster, deployment));
  });
  control.broadcast(message);

  Parallelism parallelism;
  std::vector<double> ratios;
  WireReader wire(message);
  wire.values(parallelism);
  wire.lists(ratios, choice.remedy);
  choice.layout = make_layout(deployment.shape, parallelism, control.hosts(), ratios);
  return choice;
}

}  // namespace tandem
