#include <algorithm>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "cluster/launch_context.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"
#include "launcher/mpirun.hpp"

namespace tandem::cli {
namespace {

constexpr double kLongestTimeout = 1e8;  // that the clock can count

/// It is needed before MPI starts, and so before a bad command line can be refused on all ranks.
Seconds stall_timeout_in(const std::vector<std::string>& arguments) {
  const double usual = EngineOptions().stall_timeout_seconds;
  try {
    const double asked = parse_command_line(arguments).engine.stall_timeout_seconds;
    return Seconds(asked > 0 ? std::min(asked, kLongestTimeout) : usual);
  } catch (const Error&) {
    return Seconds(usual);
  }
}

void run(const std::vector<std::string>& arguments, Job& job) {
  Invocation invocation;
  job.on_all([&] { invocation = parse_command_line(arguments); });
  if (invocation.command == nullptr) return job.on_leader([&] { emit(invocation.reply); });

  const bool needs_ranks = !invocation.plan.cluster_file;
  if (needs_ranks && !started_as_rank()) start_ranks_if_asked(invocation, arguments);
  job.on_all([&] {
    if (!needs_ranks || invocation.launch.ranks.value_or(job.size()) == job.size()) return;
    refuse("-n is {}, but the launcher started {} ranks; leave -n out under mpirun or srun",
           *invocation.launch.ranks, job.size());
  });
  job.set_log_level(invocation.log_level);
  invocation.command(invocation, job);
}

}  // namespace
}  // namespace tandem::cli

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  tandem::cli::Job job(tandem::cli::stall_timeout_in(arguments));
  try {
    tandem::cli::run(arguments, job);
    return 0;
  } catch (const std::exception& error) {
    return job.report(error);
  }
}
