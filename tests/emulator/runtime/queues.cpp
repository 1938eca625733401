// The runtime's calls about streams and events.

#include <cuda_runtime_api.h>

#include "tests/emulator/machine.hpp"
#include "tests/emulator/runtime/handles.hpp"

using namespace tandem::emulator;

namespace {

Event* find_event(const Driver& driver, cudaEvent_t handle) {
  const auto found = driver->events.find(handle);
  return found == driver->events.end() ? nullptr : &found->second;
}

}  // namespace

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  if (const cudaError_t status = start_up_status(); status != cudaSuccess) return remember(status);
  *stream = Driver()->streams.create(Driver::device(), (flags & cudaStreamNonBlocking) == 0,
                                     priority < 0);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return Driver()->streams.destroy(stream) ? cudaSuccess : bad_handle(__func__);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Driver driver;
  const std::shared_ptr<Stream> queue = driver.stream(stream);
  if (queue == nullptr) return bad_handle(__func__);
  // The empty task takes on the default stream's ties to other streams.
  driver.wait(driver->streams.enqueue(queue, nullptr));
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Driver driver;
  const std::shared_ptr<Stream> queue = driver.stream(stream);
  if (queue == nullptr) return bad_handle(__func__);
  return driver.poll(end_of(queue)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Driver driver;
  const std::shared_ptr<Stream> queue = driver.stream(stream);
  const Event* awaited = find_event(driver, event);
  if (queue == nullptr || awaited == nullptr) return bad_handle(__func__);
  if (awaited->replayed == nullptr) {
    driver->streams.enqueue(queue, nullptr, {awaited->recorded});
    return cudaSuccess;
  }
  const std::shared_ptr<Capture> capture = awaited->capture.lock();
  if (capture == nullptr) fault("a wait for an event whose capture has ended");
  if (queue->capture == nullptr) {
    queue->capture = capture;
    capture->branches[queue] =
        std::make_shared<Stream>(Stream{queue->device, false, queue->urgent});
  }
  if (queue->capture != capture) fault("a wait for an event of another capture");
  if (queue.get() == capture->origin) capture->unjoined.erase(awaited->captured_on);
  submit_node(queue, [replayed = awaited->replayed, &streams = driver->streams](const auto& on) {
    streams.enqueue(on, nullptr, {*replayed});
  });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  if (const cudaError_t status = start_up_status(); status != cudaSuccess) return remember(status);
  const Driver driver;
  *event = reinterpret_cast<cudaEvent_t>(++driver->events_created << 4);
  driver->events[*event] = {.device = Driver::device()};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Driver()->events.erase(event) != 0 ? cudaSuccess : bad_handle(__func__);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Driver driver;
  const std::shared_ptr<Stream> queue = driver.stream(stream);
  Event* record = find_event(driver, event);
  if (queue == nullptr || record == nullptr) return bad_handle(__func__);
  if (record->device != queue->device) {
    return remember(reject(cudaErrorInvalidResourceHandle,
                           "cudaEventRecord got an event of device {} and a stream of device {}",
                           record->device, queue->device));
  }
  if (queue->capture == nullptr) {
    *record = {record->device, driver->streams.enqueue(queue, nullptr)};
    return cudaSuccess;
  }
  *record = {record->device, {}, queue->capture, queue.get(), std::make_shared<Marker>()};
  submit_node(queue, [replayed = record->replayed, &streams = driver->streams](const auto& on) {
    *replayed = streams.enqueue(on, nullptr);
  });
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Driver driver;
  const Event* awaited = find_event(driver, event);
  if (awaited == nullptr) return bad_handle(__func__);
  driver.wait(Marker(awaited->recorded));  // a copy, as another thread may record it meanwhile
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Driver driver;
  const Event* awaited = find_event(driver, event);
  if (awaited == nullptr) return bad_handle(__func__);
  if (awaited->replayed != nullptr)
    fault("a query of an event that was last recorded in a capture");
  return driver.poll(awaited->recorded) ? cudaSuccess : cudaErrorNotReady;
}
