#include "tests/emulator/streams.hpp"

#include <algorithm>
#include <utility>

#include "tests/emulator/fault.hpp"

namespace tandem::emulator {

namespace {

const Marker* first_unreached(const Stream::Task& task) {
  const auto found = std::ranges::find(task.after, false, &Marker::reached);
  return found == task.after.end() ? nullptr : &*found;
}

/// Runs the stream's next task, all of whose markers are reached.
bool run_next(Stream& stream) {
  const Step& step = stream.pending.front().step;
  if (step && !step()) return false;
  stream.pending.pop_front();
  ++stream.finished;
  // A waiter's task may in turn let this stream run, if it is urgent too.
  for (const std::shared_ptr<Stream>& waiter : std::exchange(stream.urgent_waiters, {})) {
    while (!waiter->pending.empty() && first_unreached(waiter->pending.front()) == nullptr &&
           run_next(*waiter)) {
    }
    if (!waiter->pending.empty()) stream.urgent_waiters.insert(waiter);
  }
  return true;
}

}  // namespace

bool Marker::reached() const { return stream == nullptr || stream->finished >= tasks; }

bool advance(const Marker& marker) {
  while (!marker.reached()) {
    const Marker* earlier = first_unreached(marker.stream->pending.front());
    if (earlier != nullptr ? !advance(Marker(*earlier)) : !run_next(*marker.stream)) return false;
  }
  return true;
}

cudaStream_t Streams::create(int device, bool blocking, bool urgent) {
  // A number and not an address, so that a destroyed handle never becomes valid again.
  auto* handle = reinterpret_cast<cudaStream_t>(++created_ << 4);
  handles_[handle] = std::make_shared<Stream>(Stream{device, blocking, urgent});
  return handle;
}

bool Streams::destroy(cudaStream_t handle) { return handles_.erase(handle) != 0; }

std::shared_ptr<Stream> Streams::find(cudaStream_t handle, int device) {
  if (handle == nullptr || handle == cudaStreamLegacy) {
    std::shared_ptr<Stream>& stream = defaults_[device];
    if (stream == nullptr) stream = std::make_shared<Stream>(Stream{device, true});
    return stream;
  }
  const auto found = handles_.find(handle);
  return found == handles_.end() ? nullptr : found->second;
}

void submit_node(const std::shared_ptr<Stream>& stream, Node node) {
  Capture* capture = stream->capture.get();
  if (capture == nullptr) return node(stream);
  if (capture->origin == stream.get()) return capture->graph.push_back(std::move(node));
  capture->unjoined.insert(stream.get());
  capture->graph.emplace_back([branch = capture->branches.at(stream),
                               node = std::move(node)](const auto& /*origin*/) { node(branch); });
}

void Streams::submit(const std::shared_ptr<Stream>& stream, Step step) {
  submit_node(stream, [this, step = std::move(step)](const auto& on) { enqueue(on, step); });
}

Marker Streams::enqueue(const std::shared_ptr<Stream>& stream, Step step,
                        std::vector<Marker> after) {
  if (stream->capture) fault("a wait or a pageable copy on a stream during its capture");
  std::erase_if(busy_, [](const auto& other) { return other->pending.empty(); });
  if (stream->blocking) {
    const std::shared_ptr<Stream> default_stream = find(nullptr, stream->device);
    for (const std::shared_ptr<Stream>& other : busy_) {
      if (other != stream && other->blocking && other->device == stream->device &&
          (stream == default_stream || other == default_stream)) {
        after.push_back(end_of(other));
      }
    }
  }
  for (const Marker& earlier : after) {
    if (stream->urgent && !earlier.reached()) earlier.stream->urgent_waiters.insert(stream);
  }
  if (stream->pending.empty()) busy_.push_back(stream);
  stream->pending.push_back({std::move(after), std::move(step)});
  stream->last_used = ++uses_;
  return end_of(stream);
}

std::vector<Marker> Streams::ends_on(int device) const {
  std::vector<Marker> ends;
  for (const std::shared_ptr<Stream>& stream : busy_) {
    if (stream->device == device) ends.push_back(end_of(stream));
  }
  std::sort(ends.begin(), ends.end(), [](const Marker& a, const Marker& b) {
    return a.stream->last_used > b.stream->last_used;
  });
  return ends;
}

}  // namespace tandem::emulator
