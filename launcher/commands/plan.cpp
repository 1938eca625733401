#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "launcher/commands/cluster_file.hpp"
#include "launcher/commands/report.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"
#include "runtime/plan_report.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

constexpr size_t kMostRows = 16;
constexpr size_t kColumns = 100;

/// The choice, and then the others by how well they serve the goal.
std::vector<const Candidate*> ranked(const PlanReport& report, Goal goal) {
  std::vector<const Candidate*> all;
  all.reserve(report.candidates.size());
  for (const Candidate& one : report.candidates) all.push_back(&one);
  std::ranges::stable_sort(all, {}, [&](const Candidate* one) {
    return one == &report.candidates[report.chosen] ? 0 : one->cost(goal).total();
  });
  return all;
}

Json cost_json(const Cost& cost) {
  return {{"total_s", cost.total()}, {"compute_s", cost.compute}, {"network_s", cost.network}};
}

Json link_json(Link link) {
  return link.rate > 0 ? Json{{"latency_s", link.latency},
                              {"bytes_s", link.rate},
                              {"burst_bytes", link.burst}}
                       : Json();
}

Json cluster_json(const Cluster& cluster) {
  Json ranks = Json::array();
  for (const ClusterRank& rank : cluster.ranks) {
    ranks.push_back({{"host", rank.host},
                     {"memory_bytes", std::min(rank.memory, rank.limit)},
                     {"read_bytes_s", rank.speed.bandwidth},
                     {"lone_read_bytes_s", rank.speed.lone_bandwidth},
                     {"product_flop_s", rank.speed.flop_rate}});
  }
  return {{"device", cluster.gpu ? "cuda" : "cpu"},
          {"ranks", ranks},
          {"within_host", link_json(cluster.within_host)},
          {"between_hosts", link_json(cluster.between_hosts)}};
}

Json candidate_json(const Candidate& one) {
  const Fit& fit = one.fit;
  const Parallelism& ways = one.parallelism();
  const Prediction& speed = one.prediction;
  Json ranks = Json::array();
  for (int rank = 0; rank < std::ssize(fit.memory); ++rank) {
    if (fit.layout.coords[rank].idle()) continue;
    const RankMemory& memory = fit.memory[rank];
    ranks.push_back({{"rank", rank},
                     {"weight_bytes", memory.need.weights},
                     {"workspace_bytes", memory.need.workspace},
                     {"cache_bytes", memory.need.cache},
                     {"room_bytes", memory.free_memory}});
  }
  return {{"flags", ways.flags()},
          {"layout", layout_json({.tensor_parallel_size = ways.tensor,
                                  .pipeline_parallel_size = ways.pipeline,
                                  .data_parallel_size = ways.data,
                                  .expert_parallel = ways.expert,
                                  .dp_attention = ways.dp_attention})},
          {"equal_shares", fit.ratios.empty()},
          {"max_model_len", fit.context},
          {"kv_cache_tokens", fit.all_cache_tokens()},
          {"ttft_s", speed.first_token.total()},
          {"decode_tok_s", 1 / speed.next_token.total()},
          {"output_tok_s", 1 / speed.batch_token.total()},
          {"drafts", speed.drafts},
          {"concurrency", speed.concurrency},
          {"first_token", cost_json(speed.first_token)},
          {"next_token", cost_json(speed.next_token)},
          {"request", cost_json(speed.request)},
          {"batch_token", cost_json(speed.batch_token)},
          {"ranks", ranks}};
}

Json report_json(const PlanReport& report, Goal goal) {
  const Workload& load = report.workload;
  const bool measured = !report.device.empty();
  Json layouts = Json::array();
  for (const Candidate* one : ranked(report, goal)) layouts.push_back(candidate_json(*one));
  Json suggestions = Json::array();
  for (const Suggestion& one : report.suggestions) {
    suggestions.push_back({{"option", one.option},
                           {"condition", one.condition},
                           {"flags", one.parallelism.flags()},
                           {"gain", one.gain}});
  }
  return {{"basis", measured ? "measured ranks" : "prediction from a cluster file"},
          {"probe_s", measured ? Json(report.survey_seconds) : Json()},
          {"cluster", cluster_json(report.cluster)},
          {"optimize_for", goal == Goal::kLatency ? "latency" : "throughput"},
          {"input_len", load.input_len},
          {"output_len", load.output_len},
          {"batch_size", load.batch_size ? Json(*load.batch_size) : Json()},
          {"choice", report.candidates[report.chosen].parallelism().flags()},
          {"choice_for_latency", report.candidates[report.for_latency].parallelism().flags()},
          {"choice_for_throughput", report.candidates[report.for_throughput].parallelism().flags()},
          {"reason", report.reason},
          {"suggestions", suggestions},
          {"layouts", layouts}};
}

/// Breaks lines at spaces, and indents all but the first.
void print_wrapped(std::string text) {
  for (size_t line = 0; text.size() - line > kColumns;) {
    const size_t space = text.rfind(' ', line + kColumns);
    if (space == std::string::npos || space < line + 4) break;
    text.replace(space, 1, "\n  ");
    line = space + 1;
  }
  emit(text + "\n");
}

/// Such as "24.0 GiB", or "12.0 GiB to 24.0 GiB" where the ranks differ.
std::string spread(const Cluster& cluster, const auto& figure, const auto& format) {
  const auto extremes = std::ranges::minmax(cluster.ranks, {}, figure);
  const std::string least = format(figure(extremes.min));
  const std::string most = format(figure(extremes.max));
  return least == most ? least : least + " to " + most;
}

void print_cluster(const PlanReport& report, const std::optional<std::string>& file) {
  const Cluster& cluster = report.cluster;
  const std::vector<std::string> names = cluster.hosts();
  const size_t hosts = std::set(names.begin(), names.end()).size();
  const std::string device = file ? (cluster.gpu ? "GPU" : "CPU") : report.device;
  emit(fmt::format("{} on {}, on {}\n", report.family, counted(cluster.size(), device + " rank"),
                   counted(hosts, "host")));
  print_wrapped(file ? fmt::format("A prediction, as nothing was measured, from {}", *file)
                     : fmt::format("Measured in {:.2f} s", report.survey_seconds));
  const auto giga = [](double rate) { return format_figure(rate * 1e-9); };
  const auto tera = [](double rate) { return format_figure(rate * 1e-12); };
  emit(fmt::format(
      "  a rank:         reads {} GB/s, multiplies at {} TFLOP/s\n",
      spread(
          cluster, [](const ClusterRank& rank) { return rank.speed.bandwidth; }, giga),
      spread(
          cluster, [](const ClusterRank& rank) { return rank.speed.flop_rate; }, tera)));
  if (cluster.within_host.rate > 0) {
    emit(fmt::format("  within a host:  {}\n", describe(cluster.within_host)));
  }
  if (hosts > 1) emit(fmt::format("  between hosts:  {}\n", describe(cluster.between_hosts)));
}

Row row_for(const Candidate& one, char mark) {
  const auto split = [](double figure, const Cost& cost) {
    return fmt::format("{} {:>2.0f}%", format_estimate(figure), 100 * cost.network / cost.total());
  };
  const Parallelism& ways = one.parallelism();
  const Prediction& speed = one.prediction;
  const auto tokens = static_cast<double>(one.fit.all_cache_tokens());
  return {
      fmt::format("{} {}{}{}", mark, Parallelism{ways.tensor, ways.pipeline, ways.data}.flags(),
                  ways.dp_attention ? " DPA" : "", ways.expert ? " EP" : ""),
      format_bytes(one.fit.fullest().need.weights),
      std::to_string(one.fit.context),
      tokens < 999'500 ? format_estimate(tokens / 1e3) + "k" : format_estimate(tokens / 1e6) + "M",
      split(speed.first_token.total() * 1e3, speed.first_token),
      split(1 / speed.next_token.total(), speed.next_token),
      split(1 / speed.batch_token.total(), speed.batch_token),
      std::to_string(speed.concurrency)};
}

void print_table(const PlanReport& report, Goal goal) {
  emit(
      fmt::format("\nPredicted for {} tokens in and {} out. Weights are the fullest rank's.\n"
                  "A percentage is the network's part of the time; the rest is compute.\n\n",
                  report.workload.input_len, report.workload.output_len));
  std::vector<Row> rows = {
      {"", "", "longest", "KV cache", "TTFT", "one stream", "throughput", "at"},
      {"  layout", "weights", "context", "tokens", "ms", "tokens/s", "tokens/s", "once"}};
  const Candidate& chosen = report.candidates[report.chosen];
  const Candidate& for_generate = report.candidates[report.for_latency];
  const Candidate& for_serve = report.candidates[report.for_throughput];
  const auto mark_of = [&](const Candidate& one) {
    return &one == &chosen ? '*' : &one == &for_serve ? 's' : &one == &for_generate ? 'g' : ' ';
  };
  const std::vector<const Candidate*> all = ranked(report, goal);
  size_t shown = 0;
  bool abbreviated = false;
  for (const Candidate* one : all) {
    if (shown >= kMostRows && mark_of(*one) == ' ') continue;
    rows.push_back(row_for(*one, mark_of(*one)));
    abbreviated |= one->parallelism().dp_attention || one->parallelism().expert;
    ++shown;
  }
  print_rows(rows, 1);
  if (all.size() > shown)
    emit(fmt::format("  and {} slower ones, which --json lists\n", all.size() - shown));
  if (abbreviated) emit("  DPA is --enable-dp-attention, and EP --enable-expert-parallel\n");

  emit("\n");
  print_wrapped("* " + report.reason);
  const RankMemory& fullest = chosen.fit.fullest();
  emit(fmt::format("  with one context, its fullest rank needs {} and has {}\n",
                   format_bytes(fullest.need.total()), format_bytes(fullest.free_memory)));
  print_wrapped(fmt::format("{} generate would choose {}", mark_of(for_generate),
                            for_generate.parallelism().flags()));
  print_wrapped(
      fmt::format("{} serve would choose {}", mark_of(for_serve), for_serve.parallelism().flags()));
  if (!report.suggestions.empty()) emit("\nWhat would help:\n");
  for (const Suggestion& one : report.suggestions) print_wrapped("- " + one.text());
}

}  // namespace

void plan(const Invocation& invocation, Job& job) {
  const PlanOptions& asked = invocation.plan;
  PlanRequest request{
      .input_len = asked.input_len, .output_len = asked.output_len, .batch_size = asked.batch_size};
  job.on_all([&] {
    if (!asked.cluster_file) return;
    const LaunchOptions& launch = invocation.launch;
    if (job.size() > 1 || launch.ranks || launch.hosts || launch.hostfile) {
      refuse("--cluster stands in for the ranks; run it alone, or leave it out to measure them");
    }
    request.described = read_cluster_file(*asked.cluster_file);
  });
  const std::optional<PlanReport> report =
      plan_ahead(invocation.engine, request, job.control(), job.console().reporter());
  job.on_leader([&] {
    const Goal goal = invocation.engine.optimize_for;
    if (invocation.json) return emit_json(report_json(*report, goal));
    print_cluster(*report, asked.cluster_file);
    print_table(*report, goal);
  });
}

}  // namespace tandem::cli
