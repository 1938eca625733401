// The runtime's calls that capture a stream and replay it.

#include <cuda_runtime_api.h>

#include "tests/emulator/machine.hpp"
#include "tests/emulator/runtime/handles.hpp"

using namespace tandem::emulator;

namespace {

constexpr size_t kNodeBytes = 1024;  // of device memory, in an executable graph

cudaError_t bad_graph(const char* call) {
  return remember(
      reject(cudaErrorInvalidValue, "{} got a graph that is destroyed or was never made", call));
}

}  // namespace

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  if (mode != cudaStreamCaptureModeThreadLocal) fault("only thread-local capture is emulated");
  const Driver driver;
  const std::shared_ptr<Stream> stream = stream_for(__func__, driver, handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (stream == driver.stream(nullptr)) fault("the default stream cannot be captured");
  if (stream->capture) fault("the stream is already being captured");
  stream->capture = std::make_shared<Capture>(Capture{.origin = stream.get()});
  ++Driver::captures();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const Driver driver;
  const std::shared_ptr<Stream> stream = stream_for(__func__, driver, handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (!stream->capture || Driver::captures() == 0) fault("this thread began no such capture");
  --Driver::captures();
  const std::shared_ptr<Capture> capture = std::exchange(stream->capture, nullptr);
  for (const auto& [branch, replayed_on] : capture->branches) branch->capture = nullptr;
  *graph = nullptr;
  if (!capture->unjoined.empty()) return remember(cudaErrorStreamCaptureUnjoined);
  *graph = reinterpret_cast<cudaGraph_t>(++driver->graphs_created << 4);
  driver->graphs[*graph] = std::move(capture->graph);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  if (flags != 0) fault("graph flags are not emulated");
  const Driver driver;
  const auto found = driver->graphs.find(graph);
  if (found == driver->graphs.end()) return bad_graph(__func__);
  auto memory = driver->memory.hold((found->second.size() + 1) * kNodeBytes, Driver::device());
  if (memory == nullptr) return remember(cudaErrorMemoryAllocation);
  *executable = reinterpret_cast<cudaGraphExec_t>(++driver->graphs_created << 4);
  driver->executables[*executable] = found->second;
  driver->executables[*executable].emplace_back([memory](const auto& /*stream*/) {});
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  Driver driver;
  const std::shared_ptr<Stream> stream = stream_for(__func__, driver, handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  driver.make_room(stream);
  const auto found = driver->executables.find(executable);
  if (found == driver->executables.end()) return bad_graph(__func__);
  ++driver->tally.graph_launches;
  for (const Node& node : found->second) node(stream);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return Driver()->graphs.erase(graph) != 0 ? cudaSuccess : bad_graph(__func__);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return Driver()->executables.erase(executable) != 0 ? cudaSuccess : bad_graph(__func__);
}
