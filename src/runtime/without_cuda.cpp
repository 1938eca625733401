// Linked in place of the CUDA backend when there is no toolkit to build it with.

#include "backend/cuda/cuda_backend.hpp"
#include "core/error.hpp"

namespace tandem {

CudaProbe probe_cuda() {
  return {CudaProbe::State::kAbsent,
          "this build has no CUDA backend; with the CUDA toolkit installed, build again with "
          "cmake --preset release"};
}

std::unique_ptr<Backend> make_cuda_backend(int /*local_rank*/, DType /*type*/) {
  refuse("{}", probe_cuda().reason);
}

}  // namespace tandem
