#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>
#include "comm/control.hpp"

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

/// Whether Tandem started this rank's mpirun, and is its parent.
bool supervised();

/// Whether mpirun has put all of the job's ranks on this host.
bool on_one_host();

/// The variable through which Tandem tells the ranks it starts which descriptors are terminals.
inline constexpr const char* kTerminalsVariable = "TANDEM_TERMINALS";
/// Set if rank 0 is to write its log to its stdout.
inline constexpr const char* kOneStreamVariable = "TANDEM_ONE_STREAM";

/// Open MPI by default binds each of one or two ranks to a single core, which the compute threads
/// and NCCL's would then all share. This gives the rank back the CPUs that mpirun itself may use,
/// unless the user asked for a binding. Collective.
void undo_default_binding(Control& control);

}  // namespace tandem
