#pragma once

#include <mpi.h>

#include <memory>

#include "tandem/export.hpp"

namespace tandem {

class Transport;

namespace mpi {

/// The ranks of `communicator`, for one Engine's constructor. Collective.
///
/// It works on a duplicate, so the application's own messages are undisturbed. The engine calls
/// MPI from a thread of its own: initialise MPI with MPI_THREAD_MULTIPLE, or with
/// MPI_THREAD_SERIALIZED if the application makes no MPI call while the engine lives. Destroy the
/// engine before MPI_Finalize.
TANDEM_API std::shared_ptr<Transport> ranks(MPI_Comm communicator);

}  // namespace mpi
}  // namespace tandem
