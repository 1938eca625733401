
#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "launcher/mpi/launch_context.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

/// A mapping by slot or node places ranks on hosts; any other also says which CPUs they get.
bool mapping_binds(const std::string& given) {
  const std::string policy = lower_case(given);
  return std::ranges::any_of(
      std::initializer_list<const char*>{"pe=", "pe-list", "rankfile", "core", "hwthread", "cache",
                                         "socket", "package", "numa"},
      [&](const char* word) { return policy.find(word) != std::string::npos; });
}

/// Open MPI 4 passes the request to every rank in these; both versions accept them as input.
bool asked_in_environment() {
  for (const char* prefix : {"OMPI_MCA_", "PRTE_MCA_"}) {
    for (const char* name :
         {"hwloc_base_binding_policy", "hwloc_default_binding_policy", "hwloc_base_cpu_set",
          "hwloc_base_cpu_list", "hwloc_default_cpu_list", "rmaps_base_cpus_per_rank",
          "rmaps_base_cpus_per_proc", "rmaps_base_mapping_policy", "rmaps_default_mapping_policy",
          "rmaps_rank_file_path", "orte_rankfile"}) {
      const auto value = environment((std::string(prefix) + name).c_str());
      const bool mapping = std::string_view(name).ends_with("mapping_policy");
      if (value && (!mapping || mapping_binds(*value))) return true;
    }
  }
  return false;
}

/// Open MPI 5 leaves no trace of the request but mpirun's own command line.
bool asked_on_command_line(pid_t mpirun) {
  std::string previous;
  for (const std::string& argument : arguments_of(mpirun)) {
    if (argument.ends_with("binding_policy")) return true;
    if (std::exchange(previous, argument).ends_with("-map-by") && mapping_binds(argument))
      return true;
    if (!argument.starts_with('-')) continue;
    for (const char* option : {"-bind-to", "-cpu-set", "-cpu-list", "-rankfile", "-cpus-per-"}) {
      if (argument.find(option) != std::string::npos) return true;
    }
    if (argument.find("-map-by=") != std::string::npos && mapping_binds(argument)) return true;
  }
  return false;
}

}  // namespace

void undo_default_binding(Control& control) {
  const std::optional<pid_t> mpirun = open_mpi_ancestor();
  const bool asked = asked_in_environment() || (mpirun && asked_on_command_line(*mpirun));
  if (std::ranges::count(control.all_gather(asked ? "asked" : ""), "asked") > 0 || !mpirun) return;

  cpu_set_t allowed;
  if (sched_getaffinity(*mpirun, sizeof allowed, &allowed) != 0) return;
  std::error_code unreadable;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", unreadable)) {
    sched_setaffinity(std::stoi(thread.path().filename()), sizeof allowed, &allowed);
  }
}

}  // namespace tandem
