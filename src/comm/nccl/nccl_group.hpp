#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "base/reporter.hpp"
#include "comm/control.hpp"
#include "comm/group.hpp"

namespace tandem {

/// Such as "NCCL 2.18.5". Throws if the library does not load.
std::string nccl_version();

/// Sets NCCL's environment, before its first use. Collective.
void prepare_nccl(const Backend& backend, Control& control, const Reporter& reporter);

/// Joins `members`, ranks of `control` that include this one, by NCCL on the stream of the CUDA
/// `backend`. The group sums in the backend's activation type. Collective: all ranks join their own
/// groups at once, and it returns on every rank or throws on every rank. A lone member gets null.
std::unique_ptr<Group> make_nccl_group(Backend& backend, Control& control,
                                       const std::vector<int>& members,
                                       const Reporter& reporter = {});

}  // namespace tandem
