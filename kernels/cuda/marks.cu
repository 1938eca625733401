#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/marks.hpp"

namespace tandem::cuda {
namespace {

/// It takes no Turn, as it must stamp the end of the work before it.
__global__ void mark_kernel(MarkCounts* counts, MarkBoard* board, Activity activity, int peer) {
  const auto kind = static_cast<uint64_t>(activity);
  const uint64_t stamp = ptx::global_time() << kActivityBits | kind;
  const uint64_t number = counts->marks++;
  board->stamps[number % MarkBoard::kStamps] = stamp;
  if (activity == Activity::kIdle) board->steps = ++counts->steps;
  board->latest = ((number + 1) << kPeerBits | (peer + 1)) << kActivityBits | kind;
}

}  // namespace

cudaError_t mark(cudaStream_t stream, MarkCounts* counts, MarkBoard* board, Activity activity,
                 int peer) {
  return launch(mark_kernel, {dim3(1), dim3(1)}, stream, counts, board, activity, peer);
}

}  // namespace tandem::cuda
