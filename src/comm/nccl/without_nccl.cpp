// Takes the place of this folder's other sources where the toolkit has no nccl.h.

#include "comm/nccl/nccl_communicator.hpp"
#include "core/error.hpp"

namespace tandem {

std::string nccl_version() { return "no NCCL"; }

void prepare_nccl(const Backend& /*backend*/, Control& /*control*/, const Reporter& /*reporter*/) {}

std::unique_ptr<Communicator> make_nccl_communicator(Backend& /*backend*/, Control& /*control*/,
                                                     const std::vector<int>& /*members*/,
                                                     CommunicatorUse /*use*/,
                                                     const Reporter& /*reporter*/,
                                                     Seconds /*deadline*/) {
  refuse(
      "this build has no NCCL, which several GPU ranks need; install libnccl-dev and rebuild, run "
      "one rank, or pass --device cpu");
}

}  // namespace tandem
