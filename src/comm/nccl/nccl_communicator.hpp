#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "comm/communicator.hpp"
#include "comm/control.hpp"
#include "core/reporter.hpp"

namespace tandem {

/// For each phase. Starting on a host with eight GPUs and a cold disk can take a minute.
inline constexpr Seconds kNcclStartUpDeadline{120};

/// Such as "NCCL 2.18.5". Throws if the library does not load.
std::string nccl_version();

/// Sets NCCL's environment, before its first use. Collective.
void prepare_nccl(const Backend& backend, Control& control, const Reporter& reporter);

/// Joins `members`, ranks of `control` that include this one, by NCCL on the stream of the CUDA
/// `backend`. It all-reduces in the backend's activation type. Collective: all ranks join their own
/// groups at once, and it returns on every rank or throws on every rank. A lone member gets null.
std::unique_ptr<Communicator> make_nccl_communicator(Backend& backend, Control& control,
                                                     const std::vector<int>& members,
                                                     CommunicatorUse use,
                                                     const Reporter& reporter = {},
                                                     Seconds deadline = kNcclStartUpDeadline);

}  // namespace tandem
