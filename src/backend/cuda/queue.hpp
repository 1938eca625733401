#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <memory>

#include "backend/backend.hpp"

namespace tandem::cuda {

template <typename Handle, cudaError_t (*kDestroy)(Handle)>
struct Destroyer {
  void operator()(Handle handle) const { kDestroy(handle); }
};

using Stream = std::unique_ptr<CUstream_st, Destroyer<cudaStream_t, cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Destroyer<cudaEvent_t, cudaEventDestroy>>;

/// An event on the current GPU, without timing.
Event make_event();
/// A stream on the current GPU, whose work does not queue behind the blocks of a large kernel.
Stream make_urgent_stream();
/// Makes `later` wait for what `earlier` holds so far.
void order(cudaStream_t earlier, const Event& event, cudaStream_t later);

/// One GPU's stream, the fences on it, and the memory that its work uses.
class Queue {
 public:
  explicit Queue(int gpu_index);

  /// CUDA keeps a current GPU for each thread, and the thread's owner may change it at any time.
  void make_current() const;
  /// Also makes the GPU current, as whatever uses the stream needs that.
  cudaStream_t stream() const;

  Buffer allocate(size_t bytes);
  Buffer allocate_pinned(size_t bytes);

  Fence fence();
  bool reached(Fence fence);

  /// Waits for all work, and returns false if it does not end. Freeing anything would then hang
  /// behind a collective whose peer is gone, so the caller leaks it.
  bool drain() noexcept;

 private:
  static constexpr size_t kEvents = 64;

  int gpu_index_;
  Stream stream_;
  std::array<Event, kEvents> events_;  // fence n is the latest record of events_[n % kEvents]
  Fence issued_ = 0;
  Fence passed_ = 0;
  bool stuck_ = false;
};

}  // namespace tandem::cuda
