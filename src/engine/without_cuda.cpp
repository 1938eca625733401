// Linked in place of the CUDA backend and NCCL when there is no toolkit to build them with.

#include "backend/cuda/cuda_backend.hpp"
#include "base/error.hpp"
#include "comm/nccl/nccl_group.hpp"

namespace tandem {

CudaProbe probe_cuda() {
  return {CudaProbe::State::kAbsent,
          "this build has no CUDA backend; install the CUDA toolkit and build again"};
}

std::unique_ptr<Backend> make_cuda_backend(int /*local_rank*/, DType /*type*/) {
  refuse("{}", probe_cuda().reason);
}

std::string nccl_version() { return "no NCCL"; }

void prepare_nccl(const Backend& /*backend*/, Control& /*control*/, const Reporter& /*reporter*/) {}

std::unique_ptr<Group> make_nccl_group(Backend& /*backend*/, Control& /*control*/,
                                       const std::vector<int>& /*members*/,
                                       const Reporter& /*reporter*/) {
  refuse("{}", probe_cuda().reason);
}

}  // namespace tandem
