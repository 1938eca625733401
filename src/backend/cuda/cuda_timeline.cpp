#include "backend/cuda/cuda_timeline.hpp"

#include <algorithm>
#include <utility>

#include "backend/cuda/cuda_error.hpp"

namespace tandem::cuda {

CudaTimeline::CudaTimeline(Queue& queue)
    : queue_(queue),
      counts_(queue.allocate(sizeof(MarkCounts))),
      board_(queue.allocate_pinned(sizeof(MarkBoard))),
      beside_(make_urgent_stream()) {
  board().latest = board().steps = 0;
  check(cudaMemsetAsync(counts_.get(), 0, sizeof(MarkCounts), queue.stream()), "clear a counter");
}

void CudaTimeline::begin_step() {
  ++steps_begun_;
  in_step_ = true;
  enqueue(queue_.stream(), Activity::kComputing, -1);
}

void CudaTimeline::end_step() {
  in_step_ = false;
  join();
  enqueue(queue_.stream(), Activity::kIdle, -1);
}

void CudaTimeline::mark(Activity activity, int peer) {
  if (!in_step_) return;
  order(queue_.stream(), event_, beside_.get());
  forked_ = true;
  enqueue(beside_.get(), activity, peer);
}

void CudaTimeline::join() {
  if (std::exchange(forked_, false)) order(beside_.get(), event_, queue_.stream());
}

void CudaTimeline::enqueue(cudaStream_t stream, Activity activity, int peer) {
  check(cuda::mark(stream, reinterpret_cast<MarkCounts*>(counts_.get()), &board(), activity, peer),
        "run a timestamp");
}

StepSpans CudaTimeline::take_step() {
  const auto next = [&] { return board().stamps[marks_taken_++ % MarkBoard::kStamps]; };
  StepSpans spans;
  bool drafting = false;
  for (uint64_t from = next(); Activity(from & kActivityMask) != Activity::kIdle;) {
    const uint64_t to = next();
    const Seconds span = std::chrono::nanoseconds(
        static_cast<int64_t>((to & ~kActivityMask) - (from & ~kActivityMask)) >> kActivityBits);
    // The driver may set the clock back.
    const Seconds length = std::max(span, Seconds::zero());
    const auto activity = Activity(std::exchange(from, to) & kActivityMask);
    drafting |= activity == Activity::kDrafting;
    spans.total += length;
    if (drafting) spans.drafting += length;
    if (activity == Activity::kComputing || activity == Activity::kDrafting) {
      spans.computing += length;
    }
    if (activity == Activity::kSending) spans.sending += length;
    if (activity == Activity::kCollective) spans.collectives.push_back(length.count());
  }
  return spans;
}

DeviceProgress CudaTimeline::progress() const {
  const uint64_t latest = std::atomic_ref(board().latest).load();
  const uint64_t above = latest >> kActivityBits;
  DeviceProgress progress{.marks = above >> kPeerBits,
                          .activity = Activity(latest & kActivityMask),
                          .peer = static_cast<int32_t>(above % (1 << kPeerBits)) - 1};
  if (progress.activity == Activity::kDrafting ||
      (progress.activity == Activity::kIdle && std::atomic_ref(board().steps) < steps_begun_)) {
    progress.activity = Activity::kComputing;
  }
  return progress;
}

}  // namespace tandem::cuda
