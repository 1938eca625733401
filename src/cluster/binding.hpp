#pragma once

#include "comm/control.hpp"

namespace tandem {

/// Open MPI by default binds each of one or two ranks to a single core, which the compute threads
/// and NCCL's would then all share. This gives the rank back the CPUs that mpirun itself may use,
/// unless the user asked for a binding. Collective.
void undo_default_binding(Control& control);

}  // namespace tandem
