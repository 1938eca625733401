#pragma once

#include <array>

#include "backend/cuda/queue.hpp"

namespace tandem::cuda {

/// Moves pageable host memory to the device through two pinned buffers of a fixed size: the host
/// fills one while the GPU reads the other. The source is free when a call returns.
class Uploader {
 public:
  explicit Uploader(Queue& queue);

  void write(void* device, const void* host, size_t bytes);
  /// Stores the values of `host` as `type`, with no gaps between the rows.
  void write(void* device, DType type, TensorView host);

 private:
  struct Half {
    Buffer memory;
    Event read;  // recorded after the last copy out of `memory`
  };

  /// Calls fill(staging, offset, size) for each piece of [0, bytes), and sends that piece.
  template <typename Fill>
  void send(void* device, size_t bytes, Fill fill);

  Queue& queue_;
  std::array<Half, 2> halves_;
  size_t next_ = 0;
};

}  // namespace tandem::cuda
