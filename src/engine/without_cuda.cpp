// Linked in place of the CUDA backend when there is no toolkit to build it with.

#include "backend/cuda/cuda_backend.hpp"
#include "base/error.hpp"

namespace tandem {

CudaProbe probe_cuda() {
  return {CudaProbe::State::kAbsent,
          "this build has no CUDA backend; install the CUDA toolkit and build again"};
}

std::unique_ptr<Backend> make_cuda_backend(int /*local_rank*/, DType /*type*/) {
  refuse("{}", probe_cuda().reason);
}

}  // namespace tandem
