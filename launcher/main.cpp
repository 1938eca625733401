#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "launcher/invocation.hpp"
#include "launcher/job.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "launcher/mpi/mpirun.hpp"
#include "launcher/secrets.hpp"
#include "util/process.hpp"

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

/// Otherwise the next file opened would become that stream. A write to stdout must still fail.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0)
      open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
}

/// Under another MPI's launcher, Open MPI makes each process a job of its own.
void refuse_other_launcher(const Job& job) {
  const std::string started = environment("PMI_SIZE").value_or("1");
  if (job.size() > 1 || started == "1" || !environment("PMI_RANK") ||
      environment("OMPI_COMM_WORLD_SIZE")) {
    return;
  }
  refuse(
      "the launcher started {} processes, but they cannot find each other, as under MPICH or "
      "Intel MPI; use Open MPI's mpirun, srun --mpi=pmix, or --hosts",
      started);
}

void run(const std::vector<std::string>& arguments, Job& job) {
  refuse_other_launcher(job);
  Invocation invocation;
  job.on_all([&] { invocation = parse_command_line(arguments); });
  if (invocation.command == nullptr) return job.on_leader([&] { emit(invocation.reply); });

  if (invocation.log_format == LogFormat::kJson) {
    set_log_format(LogFormat::kJson);
  } else if (invocation.command == serve) {
    set_log_format(LogFormat::kStampedText);
  }
  const bool needs_ranks = !invocation.plan.cluster_file && invocation.command != bench_server;
  if (needs_ranks && !started_as_rank()) start_ranks_if_asked(invocation, arguments);
  job.on_all([&] {
    if (!needs_ranks || invocation.launch.ranks.value_or(job.size()) == job.size()) return;
    refuse("-n is {}, but the launcher started {} ranks; leave -n out under mpirun or srun",
           *invocation.launch.ranks, job.size());
  });
  job.set_log_level(invocation.log_level);
  if (job.leads()) {
    for (const std::string& flag : invocation.ignored_flags) {
      job.console().log(LogLevel::kInfo, flag + " does nothing in Tandem");
    }
  }
  invocation.command(invocation, job);
}

}  // namespace
}  // namespace tandem::cli

int main(int argc, char** argv) {
  tandem::cli::fill_closed_streams();
  const std::vector<std::string> arguments = tandem::cli::take_arguments(argc, argv);
  tandem::cli::Job job(tandem::cli::stall_timeout_in(arguments));
  try {
    tandem::cli::run(arguments, job);
    return 0;
  } catch (const std::exception& error) {
    return job.report(error);
  }
}
