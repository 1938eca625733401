#pragma once

#include "backend/cuda/cuda_timeline.hpp"

namespace tandem::cuda {

/// Backend::capture, for the work that `enqueue` puts on `queue`.
std::unique_ptr<Graph> capture_graph(Queue& queue, CudaTimeline& timeline,
                                     const std::function<void()>& enqueue);

}  // namespace tandem::cuda
