#include "runtime/plan_report.hpp"

#include <algorithm>

#include "checkpoint/locate.hpp"
#include "planner/advice.hpp"
#include "runtime/device.hpp"
#include "runtime/layout_choice.hpp"
#include "runtime/model_source.hpp"
#include "runtime/startup_checks.hpp"
#include "runtime/survey.hpp"
#include "util/wire.hpp"

namespace tandem {
namespace {

/// Only the sizes matter here, so bfloat16 stands for both 16-bit types.
DType wide_or_narrow(bool wide) { return wide ? DType::kFloat32 : DType::kBFloat16; }

DType stored_type_in(const Config& config, const EngineOptions& options) {
  return wide_or_narrow(declared_type(config) == DType::kFloat32 &&
                        options.load_format != LoadFormat::kDummy);
}

Workload workload_for(const PlanRequest& request, const Deployment& deployment) {
  const std::pair<const char*, std::optional<int>> counts[] = {
      {"--input-len", request.input_len},
      {"--output-len", request.output_len},
      {"--batch-size", request.batch_size}};
  for (const auto& [name, count] : counts) {
    if (count.value_or(1) < 1) refuse("{} is {}; give at least 1", name, *count);
  }
  const Workload usual = within_context({}, deployment);
  const Workload workload{request.input_len.value_or(usual.input_len),
                          request.output_len.value_or(usual.output_len), request.batch_size};
  if (workload.input_len + workload.output_len > deployment.context) {
    refuse("--input-len {} and --output-len {} exceed the context of {} tokens; lower them",
           workload.input_len, workload.output_len, deployment.context);
  }
  return workload;
}

Cluster within_limits(Cluster described, const EngineOptions& options) {
  if (described.gpu && options.dtype == Precision::kFloat32) {
    refuse("float32 runs only on the CPU; describe CPU hosts, or use --dtype bfloat16 or float16");
  }
  for (ClusterRank& rank : described.ranks) {
    rank.memory =
        usable_bytes(rank.memory, rank.memory, described.gpu, options.gpu_memory_utilization);
    rank.limit = options.memory_limit.value_or(rank.limit);
  }
  return described;
}

void measure(const EngineOptions& options, const ProbeLoad& load, bool cuda, Control& control,
             const Reporter& reporter, PlanReport& report) {
  const std::unique_ptr<Backend> backend = open_backend(cuda, load.type, 1, control, reporter);
  report.device = cuda ? backend->info().description : "CPU";
  const Clock::time_point began = Clock::now();
  report.cluster = survey(options, load, *backend, control, reporter);
  report.survey_seconds = Seconds(Clock::now() - began).count();
}

void choose(const EngineOptions& options, const Deployment& deployment, PlanReport& report) {
  const Cluster& cluster = report.cluster;
  const auto refuse_unfit = [&](const Fit& fit) {
    refuse_for_memory(fit.fullest(), cluster.gpu, options.memory_limit == fit.fullest().free_memory,
                      what_would_fit(fit, cluster, deployment));
  };
  const ParallelismRequest request = parallelism_request(options);
  const Parallelism asked = complete(request, deployment.shape, cluster.size());
  std::vector<Candidate>& all = report.candidates;
  all = candidates_for(cluster, deployment, report.workload);
  const auto note_best = [&] {
    report.for_latency = &best_of(all, deployment, Goal::kLatency) - all.data();
    report.for_throughput = &best_of(all, deployment, Goal::kThroughput) - all.data();
    return options.optimize_for == Goal::kLatency ? report.for_latency : report.for_throughput;
  };
  if (request.empty()) {
    if (all.empty()) refuse_unfit(nearest_fit(cluster, deployment));
    report.chosen = note_best();
    report.reason =
        reason_for(all[report.chosen], all, cluster, report.workload, options.optimize_for);
    return;
  }
  Fit fit = fit_into(cluster, deployment, asked);
  if (!fit.fits) refuse_unfit(fit);
  report.chosen = std::ranges::find(all, asked, &Candidate::parallelism) - all.begin();
  // Flags can name layouts that the planner does not try, such as DP groups in a dense model.
  if (report.chosen == all.size()) {
    const Prediction prediction = predict(cluster, deployment, fit, report.workload);
    all.push_back({std::move(fit), prediction});
  }
  report.reason = fmt::format("{} was asked for; without layout flags Tandem would choose {}",
                              asked.flags(), all[note_best()].parallelism().flags());
}

}  // namespace

std::optional<PlanReport> plan_ahead(const EngineOptions& options, const PlanRequest& request,
                                     Control& control, const Reporter& reporter) {
  check_builds_agree(control);
  control.together([&] { check_options(options); });
  const bool gpu =
      request.described ? request.described->gpu : choose_device(options, control).cuda;

  // Only rank 0 needs the model.
  PlanReport report;
  Deployment deployment;
  std::string message;
  control.together([&] {
    if (control.rank() != 0) return;
    const auto folder_of = [&](const std::string& model, const std::string& revision) {
      return locate_model(model, revision, ModelFiles::kDescription, reporter, {},
                          &control.progress(), options.download_dir)
          .path;
    };
    const std::filesystem::path folder = folder_of(options.model, options.revision);
    const Config config = Config::load(folder / "config.json", options.hf_overrides);
    const ModelSpec spec = target_spec(config, options);
    const DType stored = stored_type_in(config, options);
    const DType type = wide_or_narrow(options.dtype == Precision::kFloat32);
    deployment = deployment_of(options, spec, gpu, stored, type);
    if (options.speculate == Speculation::kDraftModel) {
      about_the_draft_model([&] {
        const std::filesystem::path own = folder_of(options.draft_model, options.draft_revision);
        const Config its = Config::load(own / "config.json");
        const ModelSpec draft = draft_spec(its, options.draft_quantization);
        check_draft_model(own, draft.shape.vocab, folder, spec.shape.vocab);
        deployment.draft_model = draft_model_cost(draft, stored_type_in(its, options), deployment);
      });
    }
    report.family = spec.family;
    report.workload = workload_for(request, deployment);
    if (request.input_len || request.output_len) {
      deployment.least_context = std::max(deployment.least_context,
                                          report.workload.input_len + report.workload.output_len);
    }
    WireWriter(message).values(probe_load_of(deployment, stored));
  });
  control.broadcast(message);
  ProbeLoad load{};
  WireReader(message).values(load);

  if (!request.described) measure(options, load, gpu, control, reporter, report);
  control.together([&] {
    if (request.described) report.cluster = within_limits(*request.described, options);
    const auto excused = control.progress().excused();  // a search that finds nothing is long
    if (control.rank() != 0) return;
    choose(options, deployment, report);
    report.suggestions =
        what_would_help(report.candidates[report.chosen], !parallelism_request(options).empty(),
                        report.cluster, deployment, report.workload, options.optimize_for);
  });
  return control.rank() == 0 ? std::optional(std::move(report)) : std::nullopt;
}

}  // namespace tandem
