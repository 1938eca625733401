#include <algorithm>

#include "core/error.hpp"
#include "launcher/commands/report.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"
#include "runtime/checkup.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

Json checkup_json(const Checkup& checkup) {
  Json all = {{"ranks", Json::array()},
              {"links", Json::array()},
              {"notes", checkup.notes},
              {"problems", Json::array()}};
  for (const RankFacts& rank : checkup.ranks) {
    all["ranks"].push_back({{"rank", all["ranks"].size()},
                            {"host", rank.host},
                            {"device", rank.device},
                            {"versions", rank.versions},
                            {"cpus", rank.cpus},
                            {"interface", rank.interface},
                            {"free_bytes", rank.memory.free},
                            {"total_bytes", rank.memory.total},
                            {"read_bytes_s", rank.speed.bandwidth}});
  }
  for (const MeasuredLink& one : checkup.links) {
    all["links"].push_back({{"hosts", Json::array({one.first_host, one.second_host})},
                            {"latency_s", one.link.latency},
                            {"bytes_s", one.link.rate}});
  }
  for (const Finding& finding : checkup.findings) {
    all["problems"].push_back({{"severity", finding.blocks ? "error" : "warning"},
                               {"problem", finding.problem},
                               {"remedy", finding.remedy}});
  }
  return all;
}

void print_checkup(const Checkup& checkup) {
  std::vector<Row> rows{
      {"rank", "host", "device", "CPUs", "memory free", "reads", "interface", "versions"}};
  for (const RankFacts& rank : checkup.ranks) {
    const bool repeats = rows.size() > 1 && rank.versions == checkup.ranks[0].versions;
    rows.push_back({std::to_string(rows.size() - 1), rank.host, rank.device, rank.cpus,
                    format_bytes(rank.memory.free) + " of " + format_bytes(rank.memory.total),
                    format_figure(rank.speed.bandwidth * 1e-9) + " GB/s",
                    rank.interface.empty() ? "-" : rank.interface,
                    repeats ? "as rank 0" : rank.versions});
  }
  print_rows(rows, rows[0].size());
  emit("\n");
  for (const MeasuredLink& one : checkup.links) {
    const bool within = one.first_host == one.second_host;
    emit(fmt::format(
        "{}: {}\n", within ? "within " + one.first_host : one.first_host + " to " + one.second_host,
        describe(one.link)));
  }
  for (const std::string& note : checkup.notes) emit(note + "\n");
  for (const Finding& finding : checkup.findings) {
    emit(fmt::format("\n{:<8} {}\n{:<8} {}\n", finding.blocks ? "error:" : "warning:",
                     finding.problem, "remedy:", finding.remedy));
  }
  if (checkup.findings.empty()) emit("no problems found\n");
}

}  // namespace

void doctor(const Invocation& invocation, Job& job) {
  const Checkup checkup = check_up(invocation.engine, job.interfaces(), job.control());
  job.on_leader([&] {
    invocation.json ? emit_json(checkup_json(checkup)) : print_checkup(checkup);
    const auto errors = std::ranges::count(checkup.findings, true, &Finding::blocks);
    if (errors == 0) return;
    fail(ErrorKind::kSystem, "{} would stop a run; see the remed{} in the report",
         counted(errors, "problem"), errors == 1 ? "y" : "ies");
  });
}

}  // namespace tandem::cli
