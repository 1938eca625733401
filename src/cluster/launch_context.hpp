#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace tandem {

/// Whether mpirun or srun started this process as a rank.
bool started_as_rank();

/// The mpirun, or its daemon on another host, that started this process.
std::optional<pid_t> open_mpi_ancestor();

/// A process's command line; empty if it cannot be read.
std::vector<std::string> arguments_of(pid_t process);

/// Whether a person is at the other end of standard input or error. Under mpirun a rank's own
/// descriptors say nothing about that.
bool reaches_terminal(int descriptor);

/// The variable through which Tandem tells the ranks it starts which descriptors are terminals.
inline constexpr const char* kTerminalsVariable = "TANDEM_TERMINALS";

}  // namespace tandem
