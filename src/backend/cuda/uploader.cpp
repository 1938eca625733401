#include "backend/cuda/uploader.hpp"

#include <algorithm>
#include <cstring>

#include "backend/cuda/cuda_error.hpp"
#include "util/strings.hpp"

namespace tandem::cuda {
namespace {

constexpr size_t kHalfBytes = 16 * kMiB;

}  // namespace

Uploader::Uploader(Queue& queue) : queue_(queue) {
  for (Half& half : halves_) half = {queue.allocate_pinned(kHalfBytes), make_event()};
}

template <typename Fill>
void Uploader::send(void* device, size_t bytes, Fill fill) {
  constexpr std::string_view kAction = "copy to the GPU";
  cudaStream_t stream = queue_.stream();
  for (size_t offset = 0; offset < bytes; offset += kHalfBytes) {
    const size_t size = std::min(kHalfBytes, bytes - offset);
    const Half& half = halves_[next_++ % halves_.size()];
    check(cudaEventSynchronize(half.read.get()), kAction);
    fill(half.memory.get(), offset, size);
    check(cudaMemcpyAsync(static_cast<std::byte*>(device) + offset, half.memory.get(), size,
                          cudaMemcpyHostToDevice, stream),
          kAction);
    check(cudaEventRecord(half.read.get(), stream), kAction);
  }
}

void Uploader::write(void* device, const void* host, size_t bytes) {
  send(device, bytes, [&](std::byte* staging, size_t offset, size_t size) {
    std::memcpy(staging, static_cast<const std::byte*>(host) + offset, size);
  });
}

void Uploader::write(void* device, DType type, TensorView host) {
  const size_t width = size_of(type);
  const size_t cols = host.cols;
  send(device, host.rows * cols * width, [&](std::byte* staging, size_t offset, size_t size) {
    // A piece may begin and end within a row.
    const size_t end = (offset + size) / width;
    for (size_t index = offset / width; index < end;) {
      const size_t col = index % cols;
      const size_t count = std::min(cols - col, end - index);
      convert(host.row(index / cols) + col * size_of(host.type), host.type, staging, type, count);
      staging += count * width;
      index += count;
    }
  });
}

}  // namespace tandem::cuda
