#include "launcher/mpi/launch_context.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include "util/process.hpp"

namespace tandem {

bool started_as_rank() {
  // A Slurm step of one task is often a shell, from which the user means to start ranks.
  if (environment("OMPI_COMM_WORLD_SIZE")) return true;
  if (const auto tasks = environment("SLURM_STEP_NUM_TASKS")) return *tasks != "1";
  return environment("PMIX_RANK") || environment("PMI_RANK");
}

bool supervised() { return started_as_rank() && environment(kTerminalsVariable); }

bool on_one_host() {
  const std::optional<std::string> ranks = environment("OMPI_COMM_WORLD_SIZE");
  return ranks && ranks == environment("OMPI_COMM_WORLD_LOCAL_SIZE");
}

std::optional<pid_t> open_mpi_ancestor() {
  const auto status_of = [](pid_t process, std::string_view label) {
    return word_after(fmt::format("/proc/{}/status", process), label);
  };
  if (!environment("OMPI_COMM_WORLD_SIZE")) return std::nullopt;
  for (pid_t process = getppid(); process > 0;
       process =
           static_cast<pid_t>(std::strtol(status_of(process, "PPid:").c_str(), nullptr, 10))) {
    const std::string name = status_of(process, "Name:");
    for (const char* launcher : {"mpirun", "mpiexec", "orte", "prte"}) {
      if (name.starts_with(launcher)) return process;
    }
  }
  return std::nullopt;
}

std::vector<std::string> arguments_of(pid_t process) {
  std::ifstream file(fmt::format("/proc/{}/cmdline", process));
  std::vector<std::string> arguments;
  for (std::string argument; std::getline(file, argument, '\0');) arguments.push_back(argument);
  return arguments;
}

bool reaches_terminal(int descriptor) {
  if (const auto terminals = environment(kTerminalsVariable)) {
    return terminals->find(std::to_string(descriptor)) != std::string::npos;
  }
  const std::optional<pid_t> mpirun = open_mpi_ancestor();
  if (!mpirun) return isatty(descriptor) != 0;
  std::error_code unreadable;
  const std::string target =
      std::filesystem::read_symlink(fmt::format("/proc/{}/fd/{}", *mpirun, descriptor), unreadable);
  return target.starts_with("/dev/pts/") || target.starts_with("/dev/tty");
}

}  // namespace tandem
