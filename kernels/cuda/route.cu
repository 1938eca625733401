#include "kernels/cuda/route.cuh"

namespace tandem::cuda {
namespace {

__global__ void route_kernel(Turn turn, RouteStep step) {
  turn.take();
  routing::route_row(step, static_cast<int>(blockIdx.x), dynamic_shared<char>(), step.choices);
}

}  // namespace

cudaError_t route(cudaStream_t stream, const RouteStep& step) {
  if (step.logits.empty()) return cudaSuccess;
  return launch(route_kernel,
                {dim3(step.logits.rows), dim3(kWarpSize), routing::shared_bytes(step)}, stream,
                step);
}

}  // namespace tandem::cuda
