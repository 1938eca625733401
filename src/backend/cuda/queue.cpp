#include "backend/cuda/queue.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/cuda/cuda_error.hpp"
#include "util/poll.hpp"
#include "util/strings.hpp"

namespace tandem::cuda {
namespace {

constexpr Seconds kDrainSpin{0.001};
constexpr Seconds kDrainDeadline{10};

}  // namespace

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event(event);
}

Stream make_urgent_stream() {
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "rank its streams");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  return Stream(stream);
}

void order(cudaStream_t earlier, const Event& event, cudaStream_t later) {
  check(cudaEventRecord(event.get(), earlier), "record an event");
  check(cudaStreamWaitEvent(later, event.get(), 0), "wait for an event");
}

Queue::Queue(int gpu_index) : gpu_index_(gpu_index) {
  make_current();
  // Non-blocking, so that a host application's default stream and this one never wait for each
  // other.
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  stream_.reset(stream);
  for (Event& event : events_) event = make_event();
}

void Queue::make_current() const { check(cudaSetDevice(gpu_index_), "open the GPU"); }

cudaStream_t Queue::stream() const {
  make_current();
  return stream_.get();
}

Buffer Queue::allocate(size_t bytes) {
  make_current();
  void* data = nullptr;
  check(cudaMalloc(&data, std::max<size_t>(bytes, 1)),
        fmt::format("allocate {} on GPU {}", format_bytes(bytes), gpu_index_));
  return {static_cast<std::byte*>(data), [this](std::byte* owned) {
            if (drain()) cudaFree(owned);
          }};
}

Buffer Queue::allocate_pinned(size_t bytes) {
  make_current();
  void* data = nullptr;
  check(cudaMallocHost(&data, std::max<size_t>(bytes, 1)),
        fmt::format("pin {} of host memory", format_bytes(bytes)));
  return {static_cast<std::byte*>(data), [this](std::byte* owned) {
            if (drain()) cudaFreeHost(owned);
          }};
}

Fence Queue::fence() {
  check(cudaEventRecord(events_[(issued_ + 1) % kEvents].get(), stream()), "record an event");
  return ++issued_;
}

bool Queue::reached(Fence fence) {
  if (fence <= passed_) return true;
  make_current();
  // If its event has been used again, the oldest fence that still has one stands in for it.
  if (issued_ >= fence + kEvents) fence = issued_ - kEvents + 1;
  const cudaError_t status = cudaEventQuery(events_[fence % kEvents].get());
  if (!settled(status)) return false;
  check(status, "finish a step");
  passed_ = fence;
  return true;
}

bool Queue::drain() noexcept {
  cudaSetDevice(gpu_index_);
  const auto idle = [&] { return settled(cudaStreamQuery(stream_.get())); };
  stuck_ = !poll_until(idle, kDrainSpin, stuck_ ? Seconds(0) : kDrainDeadline);
  return !stuck_;
}

}  // namespace tandem::cuda
