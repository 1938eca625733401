#pragma once

#include <optional>
#include <string>

#include "comm/control.hpp"
#include "core/reporter.hpp"
#include "planner/suggestions.hpp"

namespace tandem {

struct PlanRequest {
  /// Stands in for the job's own ranks. Its memory is the whole of each device.
  std::optional<Cluster> described;
  std::optional<int> input_len;
  std::optional<int> output_len;
  std::optional<int> batch_size;
};

struct PlanReport {
  std::string family;
  std::string device;  // empty for a described cluster
  Cluster cluster;
  double survey_seconds = 0;
  Workload workload;
  std::vector<Candidate> candidates;
  size_t chosen = 0;
  // What `generate` and `serve` would choose with no layout flags.
  size_t for_latency = 0;
  size_t for_throughput = 0;
  std::string reason;
  std::vector<Suggestion> suggestions;
};

/// What an engine with `options` would find and choose, from config.json alone. Refuses a model
/// that would not fit. Collective; only rank 0 gets the report.
std::optional<PlanReport> plan_ahead(const EngineOptions& options, const PlanRequest& request,
                                     Control& control, const Reporter& reporter);

}  // namespace tandem
