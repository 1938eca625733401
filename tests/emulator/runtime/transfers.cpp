// The runtime's calls that allocate, copy and fill memory.

#include <cuda_runtime_api.h>

#include <cstring>
#include <vector>

#include "tests/emulator/machine.hpp"
#include "tests/emulator/runtime/handles.hpp"

using namespace tandem::emulator;

namespace {

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  if (const cudaError_t status = start_up_status(); status != cudaSuccess) return remember(status);
  Driver::forbid_in_capture("an allocation");
  ++Driver()->tally.allocations;
  *pointer = bytes == 0 ? nullptr : Driver()->memory.allocate(bytes, device);
  return remember(bytes != 0 && *pointer == nullptr ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t release(const char* call, void* pointer, bool pinned) {
  if (pointer == nullptr) return remember(start_up_status());
  Driver driver;
  ++driver->tally.allocations;
  const Allocation* allocation = driver->memory.find(pointer);
  // Destructors ignore the status, so this cannot be left to it.
  if (allocation == nullptr || allocation->freed || allocation->start != pointer ||
      (allocation->device == kPinnedHost) != pinned) {
    fault("{} cannot free {}", call, driver->memory.describe(pointer, 1));
  }
  driver.wait_for_device(pinned ? Driver::device() : allocation->device);
  driver->memory.release(*allocation);
  return cudaSuccess;
}

/// Rows of `width` bytes. A plain copy has one.
struct Copy {
  void* target;
  size_t target_pitch;
  const void* source;
  size_t source_pitch;
  size_t width;
  size_t rows;

  size_t extent(size_t pitch) const { return (rows - 1) * pitch + width; }

  void run() const {
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(static_cast<std::byte*>(target) + row * target_pitch,
                  static_cast<const std::byte*>(source) + row * source_pitch, width);
    }
  }

  bool overlaps() const {
    const auto to = reinterpret_cast<uintptr_t>(target);
    const auto from = reinterpret_cast<uintptr_t>(source);
    return to < from + width && from < to + width;
  }
};

bool on_device(const Allocation* allocation) {
  return allocation != nullptr && allocation->device != kPinnedHost;
}

cudaMemcpyKind direction(bool from_device, bool to_device) {
  if (from_device) return to_device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  return to_device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

/// Returns as early as the runtime's documentation allows: even cudaMemcpy from pageable memory
/// returns once the source is staged, which can be before the data has arrived.
cudaError_t copy(const char* call, Copy copy, cudaMemcpyKind kind, cudaStream_t handle,
                 bool asynchronous) {
  Driver driver;
  const std::shared_ptr<Stream> stream = stream_for(call, driver, handle);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (copy.width == 0 || copy.rows == 0) return cudaSuccess;
  if (copy.width > copy.source_pitch || copy.width > copy.target_pitch) {
    return remember(reject(cudaErrorInvalidPitchValue, "{} has a pitch below its width", call));
  }

  const Memory& memory = driver->memory;
  const Allocation* source = memory.find(copy.source);
  const Allocation* target = memory.find(copy.target);
  if (kind != cudaMemcpyDefault && kind != direction(on_device(source), on_device(target))) {
    return remember(reject(cudaErrorInvalidValue, "{} has the wrong kind for a copy from {} to {}",
                           call, memory.describe(copy.source, copy.width),
                           memory.describe(copy.target, copy.width)));
  }
  if (source != nullptr) {
    memory.require_reachable("the source of a copy", copy.source, copy.extent(copy.source_pitch),
                             stream->device);
  }
  if (target != nullptr) {
    memory.require_reachable("the target of a copy", copy.target, copy.extent(copy.target_pitch),
                             stream->device);
  }
  if (copy.overlaps()) fault("the source and target of {} overlap", call);

  ++driver->tally.copies;
  driver->tally.copied_bytes += static_cast<int64_t>(copy.width * copy.rows);
  if (asynchronous && source != nullptr && target != nullptr && stream->capture) {
    driver->streams.submit(stream, [copy] {
      copy.run();
      return true;
    });
    return cudaSuccess;
  }

  std::vector<std::byte> staged;
  if (source == nullptr) {
    if (!asynchronous) driver.wait(driver->streams.enqueue(stream, nullptr));
    staged.resize(copy.width * copy.rows);
    Copy{staged.data(), copy.width, copy.source, copy.source_pitch, copy.width, copy.rows}.run();
    copy.source = staged.data();
    copy.source_pitch = copy.width;
  }
  const Marker done = driver->streams.enqueue(stream, [copy, staged = std::move(staged)] {
    copy.run();
    return true;
  });
  const bool uses_pinned = !on_device(target) || (source != nullptr && !on_device(source));
  const bool host_only = !on_device(source) && !on_device(target);
  if (target == nullptr || host_only || (!asynchronous && uses_pinned)) driver.wait(done);
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, Driver::device());
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, kPinnedHost);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, kPinnedHost);
}

cudaError_t cudaFree(void* pointer) { return release(__func__, pointer, false); }
cudaError_t cudaFreeHost(void* pointer) { return release(__func__, pointer, true); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (const cudaError_t status = start_up_status(); status != cudaSuccess) return remember(status);
  *total = memory_bytes();
  *free = *total - std::min(*total, Driver()->memory.used_bytes(Driver::device()));
  // The page cache fills the host's memory, and counts as used though it would give way.
  if (is_integrated()) *free = std::min<size_t>(*free, size_t{1} << 20);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  return copy(__func__, {target, bytes, source, bytes, bytes, 1}, kind, nullptr, false);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(__func__, {target, bytes, source, bytes, bytes, 1}, kind, stream, true);
}

cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                              size_t source_pitch, size_t width, size_t rows, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return copy(__func__, {target, target_pitch, source, source_pitch, width, rows}, kind, stream,
              true);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  const Driver driver;
  const std::shared_ptr<Stream> queue = stream_for(__func__, driver, stream);
  if (queue == nullptr) return cudaErrorInvalidResourceHandle;
  if (bytes == 0) return cudaSuccess;
  driver->memory.require_reachable("the target of a fill", target, bytes, queue->device);
  ++driver->tally.launches;
  driver->streams.submit(queue, [=] {
    std::memset(target, value, bytes);
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t bytes) {
  return cudaMemsetAsync(target, value, bytes, nullptr);  // the real one does not wait either
}
