// Takes the place of this folder's other sources where the toolkit has no nccl.h.

#include "base/error.hpp"
#include "comm/nccl/nccl_group.hpp"

namespace tandem {

std::string nccl_version() { return "no NCCL"; }

void prepare_nccl(const Backend& /*backend*/, Control& /*control*/, const Reporter& /*reporter*/) {}

std::unique_ptr<Group> make_nccl_group(Backend& /*backend*/, Control& /*control*/,
                                       const std::vector<int>& /*members*/,
                                       const Reporter& /*reporter*/) {
  refuse(
      "this build has no NCCL, which several GPU ranks need; install libnccl-dev and rebuild, run "
      "one rank, or pass --device cpu");
}

}  // namespace tandem
