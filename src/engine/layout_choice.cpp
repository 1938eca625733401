#include "engine/layout_choice.hpp"

#include "base/wire.hpp"
#include "engine/survey.hpp"
#include "layout/advice.hpp"

namespace tandem {
namespace {

struct Decision {
  Fit fit;
  std::string reason;
};

Decision obey(const Parallelism& asked, const Cluster& cluster, const Deployment& deployment) {
  Fit fit = fit_into(cluster, deployment, asked);
  const char* reason =
      fit.shares.empty() ? "" : "shares follow each rank's memory, as equal ones would fit worse";
  return {std::move(fit), reason};
}

Decision decide(Goal goal, const Cluster& cluster, const Deployment& deployment) {
  const Workload workload = usual_workload(deployment);
  const std::vector<Candidate> candidates = candidates_for(cluster, deployment, workload);
  if (candidates.empty()) return {nearest_fit(cluster, deployment), ""};
  const Candidate& best = best_of(candidates, deployment, goal);
  return {best.fit, reason_for(best, candidates, cluster, workload, goal)};
}

}  // namespace

ParallelismRequest parallelism_request(const EngineOptions& options) {
  return {options.tensor_parallel_size, options.pipeline_parallel_size, options.data_parallel_size,
          options.enable_expert_parallel, options.enable_dp_attention};
}

LayoutChoice choose_layout(const EngineOptions& options, const ModelSpec& spec, DType stored,
                           DType type, Backend& backend, Control& control,
                           const Reporter& reporter) {
  const Deployment deployment =
      deployment_of(options, spec.shape, spec.context, backend.info().kind == "cuda", stored, type);
  const ParallelismRequest request = parallelism_request(options);
  const bool open = request.empty() && control.size() > 1;
  const Cluster cluster =
      open ? survey(options, {stored, type, model_bytes(deployment)}, backend, control, reporter)
           : survey_memory(options, backend, control);

  // Rank 0 decides for all, as two kinds of processor may round differently.
  LayoutChoice choice;
  std::string message;
  control.together([&] {
    if (control.rank() != 0) return;
    const Decision decision =
        open ? decide(options.optimize_for, cluster, deployment)
             : obey(complete(request, spec.shape, control.size()), cluster, deployment);
    const Fit& fit = decision.fit;
    if (fit.fits) choice.reason = decision.reason;
    WireWriter wire(message);
    wire.values(fit.layout.parallelism);
    wire.lists(fit.shares, fit.fits ? std::string() : what_would_fit(fit, cluster, deployment));
  });
  control.broadcast(message);

  Parallelism parallelism;
  std::vector<double> shares;
  WireReader wire(message);
  wire.values(parallelism);
  wire.lists(shares, choice.remedy);
  choice.layout = make_layout(spec.shape, parallelism, control.hosts(), shares);
  return choice;
}

}  // namespace tandem
