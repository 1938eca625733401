#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "base/reporter.hpp"
#include "comm/control.hpp"
#include "comm/group.hpp"

namespace tandem {

/// All ranks of `control`, joined by NCCL on the stream of the CUDA `backend`. It sums in the
/// backend's activation type. Collective: it returns on every rank or throws on every rank.
std::unique_ptr<Group> make_nccl_group(Backend& backend, Control& control,
                                       const Reporter& reporter);

}  // namespace tandem
