#include "backend/cuda/graph.hpp"

#include "backend/cuda/cuda_error.hpp"

namespace tandem::cuda {
namespace {

using Recording = std::unique_ptr<CUgraph_st, Destroyer<cudaGraph_t, cudaGraphDestroy>>;
using Executable =
    std::unique_ptr<CUgraphExec_st, Destroyer<cudaGraphExec_t, cudaGraphExecDestroy>>;

void check_graph(cudaError_t status, std::string_view action) {
  check(status, action, "pass --enforce-eager to run without CUDA graphs");
}

class CudaGraph final : public Graph {
 public:
  CudaGraph(Queue& queue, CudaTimeline& timeline, const Recording& recording)
      : queue_(queue), timeline_(timeline) {
    cudaGraphExec_t executable = nullptr;
    check_graph(cudaGraphInstantiateWithFlags(&executable, recording.get(), 0), "build a graph");
    executable_.reset(executable);
  }

  void replay() override {
    timeline_.join();
    check_graph(cudaGraphLaunch(executable_.get(), queue_.stream()), "launch a graph");
  }

 private:
  Queue& queue_;
  CudaTimeline& timeline_;
  Executable executable_;
};

cudaError_t end_capture(cudaStream_t stream, Recording& recording) {
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &graph);
  recording.reset(graph);
  return status;
}

}  // namespace

std::unique_ptr<Graph> capture_graph(Queue& queue, CudaTimeline& timeline,
                                     const std::function<void()>& enqueue) {
  timeline.join();
  cudaStream_t stream = queue.stream();
  // In the global mode, an allocation on any other thread of the application would fail.
  check_graph(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "start a capture");
  Recording recording;
  try {
    enqueue();
    timeline.join();
  } catch (...) {
    // A stream that still captures cannot be drained, and NCCL would wait for the recording.
    end_capture(stream, recording);
    timeline.forget_capture();
    cudaGetLastError();
    throw;
  }
  check_graph(end_capture(stream, recording), "capture a step");
  return std::make_unique<CudaGraph>(queue, timeline, recording);
}

}  // namespace tandem::cuda
