#pragma once

#include <atomic>

#include "backend/cuda/queue.hpp"
#include "kernels/cuda/marks.hpp"

namespace tandem::cuda {

/// A step's first and last marks are in its stream. The others, two for each collective, would
/// delay it by several percent there, so they run on a stream beside it.
class CudaTimeline final : public Timeline {
 public:
  explicit CudaTimeline(Queue& queue);

  void begin_step() override;
  void end_step() override;
  void mark(Activity activity, int peer) override;
  StepSpans take_step() override;
  DeviceProgress progress() const override;

  /// Makes the queue wait for the marks so far. A graph needs that before it, and at its end.
  void join();
  /// After a capture that failed, whose marks will never run.
  void forget_capture() { forked_ = false; }

 private:
  MarkBoard& board() const { return *reinterpret_cast<MarkBoard*>(board_.get()); }
  void enqueue(cudaStream_t stream, Activity activity, int peer);

  Queue& queue_;
  Buffer counts_;
  Buffer board_;
  Stream beside_;
  Event event_ = make_event();
  bool in_step_ = false;
  bool forked_ = false;
  std::atomic<uint64_t> steps_begun_ = 0;
  uint64_t marks_taken_ = 0;
};

}  // namespace tandem::cuda
