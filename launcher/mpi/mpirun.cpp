#include "launcher/mpi/mpirun.hpp"

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "core/error.hpp"
#include "launcher/mpi/hosts.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "launcher/mpi/supervisor.hpp"
#include "launcher/secrets.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem::cli {
namespace {

using Arguments = std::vector<std::string>;

constexpr int kMostRanks = 4096;

/// Another host's ranks get a fresh environment, which must agree with this one on these.
void forward_environment(Arguments& command) {
  constexpr std::string_view kPrefixes[] = {"HF_",
                                            "HUGGINGFACE_",
                                            "HUGGING_FACE_",
                                            "TRANSFORMERS_OFFLINE=",
                                            "XDG_CACHE_HOME=",
                                            "NCCL_",
                                            "TANDEM_",
                                            "VLLM_API_KEY=",
                                            "CUDA_VISIBLE_DEVICES=",
                                            "LD_LIBRARY_PATH=",
                                            "SSL_CERT_",
                                            "CURL_CA_BUNDLE=",
                                            "REQUESTS_CA_BUNDLE=",
                                            "all_proxy=",
                                            "ALL_PROXY=",
                                            "http_proxy=",
                                            "https_proxy=",
                                            "no_proxy=",
                                            "HTTPS_PROXY=",
                                            "NO_PROXY="};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    if (std::ranges::none_of(kPrefixes, [&](auto prefix) { return setting.starts_with(prefix); })) {
      continue;
    }
    // By name alone, so that a token stays off the command line.
    command.insert(command.end(), {"-x", std::string(setting.substr(0, setting.find('=')))});
  }
}

/// mpirun takes a lone ":" to start another program, so it is joined to its option.
void append_own_arguments(const Arguments& arguments, Arguments& command) {
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  for (const std::string& argument : arguments) {
    if (argument == ":") {
      command.back() += command.back().starts_with("--") ? "=:" : ":";
    } else {
      command.push_back(argument);
    }
  }
}

/// Of the library that was loaded, which may be newer than the one that Tandem was built with.
long open_mpi_version() {
  char text[MPI_MAX_LIBRARY_VERSION_STRING] = {};
  int length = 0;
  MPI_Get_library_version(text, &length);
  constexpr std::string_view kName = "Open MPI v";
  return std::string_view(text).starts_with(kName) ? std::strtol(text + kName.size(), nullptr, 10)
                                                   : 0;
}

/// The hosts' `slots`, unless -tp or the lack of hosts leaves it to the layout.
int64_t ranks_for(const EngineOptions& options, int slots) {
  if (slots > 0 && !options.tensor_parallel_size) return slots;
  // A size out of range is refused by name later.
  const auto size = [](std::optional<int> n) { return n > 0 && n <= kMostRanks ? *n : int64_t{1}; };
  const int64_t stages = size(options.pipeline_parallel_size);
  const int64_t data = size(options.data_parallel_size);
  const int64_t tensor = size(options.tensor_parallel_size);
  if (!options.enable_dp_attention) return tensor * stages * data;
  return (options.tensor_parallel_size ? tensor : data) * stages;
}

/// Inside an allocation, mpirun takes its hosts from the scheduler.
bool stays_on_this_host(const std::vector<Host>& hosts) {
  if (hosts.empty()) {
    return environment("SLURM_JOB_NUM_NODES").value_or("1") == "1" &&
           !environment("PBS_NODEFILE") && !environment("LSB_JOBID") && !environment("PE_HOSTFILE");
  }
  return std::ranges::all_of(hosts, [](const Host& host) {
    return is_among(host.name, {"localhost", "127.0.0.1", host_name()});
  });
}

}  // namespace

void start_ranks_if_asked(const Invocation& invocation, const Arguments& arguments) {
  const LaunchOptions& launch = invocation.launch;
  if (launch.hosts && launch.hostfile) refuse("--hosts and --hostfile were both given; keep one");
  std::vector<Host> hosts;
  if (launch.hosts) hosts = parse_hosts(*launch.hosts);
  if (launch.hostfile) hosts = read_hostfile(*launch.hostfile);

  std::string host_list;
  int slots = 0;
  for (const Host& host : hosts) {
    host_list += fmt::format("{}{}:{}", host_list.empty() ? "" : ",", host.name, host.ranks);
    slots += host.ranks;
  }
  const int64_t ranks = launch.ranks ? *launch.ranks : ranks_for(invocation.engine, slots);
  if (ranks < 1 || ranks > kMostRanks) {
    refuse("{} {} ranks; give from 1 to {}", launch.ranks ? "-n asks for" : "-tp, -pp and -dp take",
           ranks, kMostRanks);
  }
  if (ranks == 1 && hosts.empty()) return;

  const double patience = std::clamp(invocation.engine.stall_timeout_seconds, 5.0, 86400.0);
  Supervision supervision{.start_timeout = Seconds(patience),
                          .edits_turns = invocation.command == chat && isatty(STDIN_FILENO) != 0};
  if (invocation.command == serve) {
    supervision.shutdown_timeout = Seconds(invocation.serve.shutdown_timeout_seconds);
  }
  if (supervision.joins_streams()) setenv(kOneStreamVariable, "1", 1);
  // The dash keeps the variable from being empty.
  std::string terminals = "-";
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (isatty(stream) != 0) terminals += std::to_string(stream);
  }
  setenv(kTerminalsVariable, terminals.c_str(), 1);
  Arguments command = {"mpirun",    "-np",  std::to_string(ranks),
                       "--bind-to", "none", "--oversubscribe"};
  if (open_mpi_version() >= 5) command.insert(command.end(), {"--output", ":raw"});
  if (geteuid() == 0) command.emplace_back("--allow-run-as-root");
  if (!hosts.empty()) command.insert(command.end(), {"-H", host_list});
  if (stays_on_this_host(hosts)) {
    std::ranges::copy(keep_mpirun_on_loopback(), std::back_inserter(command));
  }
  const Arguments shown = keys_in_environment(arguments);
  forward_environment(command);
  append_own_arguments(shown, command);
  supervise(std::move(command), supervision);
}

}  // namespace tandem::cli
