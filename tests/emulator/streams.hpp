#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

namespace tandem::emulator {

struct Stream;

/// The point at which a stream has finished its first `tasks` tasks.
struct Marker {
  std::shared_ptr<Stream> stream;
  uint64_t tasks = 0;

  bool reached() const;
};

/// Does a task's work, with device memory open. False means that it waits for another process and
/// is to be called again.
using Step = std::function<bool()>;

/// Enqueues one piece of work, with the arguments that it was first given. It may be called again.
using Node = std::function<void(const std::shared_ptr<Stream>&)>;
using Graph = std::vector<Node>;

/// A graph in the making. Other streams become branches of it by waiting for one of its events.
struct Capture {
  Graph graph;
  Stream* origin = nullptr;
  std::map<std::shared_ptr<Stream>, std::shared_ptr<Stream>> branches;  // and where each replays
  std::set<const Stream*> unjoined;
};

struct Stream {
  struct Task {
    std::vector<Marker> after;
    Step step;  // empty in a task that only waits
  };

  int device = 0;
  bool blocking = false;  // ordered with the device's default stream
  bool urgent = false;    // of high priority: its work runs as soon as it can
  std::set<std::shared_ptr<Stream>> urgent_waiters;
  std::deque<Task> pending;
  uint64_t finished = 0;
  uint64_t last_used = 0;
  std::shared_ptr<Capture> capture;
};

/// Enqueues `node` on `stream`, or adds it to the graph that the stream is capturing.
void submit_node(const std::shared_ptr<Stream>& stream, Node node);

inline Marker end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->finished + stream->pending.size()};
}

/// Runs the tasks before `marker` and those that they wait for, and no others: work that nobody
/// waits for is as late as CUDA allows, unless it is urgent. False if a task has to be called
/// again.
bool advance(const Marker& marker);

/// Every stream of the process.
class Streams {
 public:
  cudaStream_t create(int device, bool blocking, bool urgent = false);

  /// The handle dies, while the stream's work stays queued. False for a bad handle.
  bool destroy(cudaStream_t handle);

  /// Null for a bad handle. The null handle is the default stream of `device`.
  std::shared_ptr<Stream> find(cudaStream_t handle, int device);

  /// For work that a graph can hold. Each replay runs a copy of `step`.
  void submit(const std::shared_ptr<Stream>& stream, Step step);
  /// For work that it cannot.
  Marker enqueue(const std::shared_ptr<Stream>& stream, Step step, std::vector<Marker> after = {});

  /// The ends of the busy streams of `device`. The last used comes first, as that order is the
  /// one most likely to show a missing wait.
  std::vector<Marker> ends_on(int device) const;
  const std::vector<std::shared_ptr<Stream>>& busy() const { return busy_; }

 private:
  std::map<cudaStream_t, std::shared_ptr<Stream>> handles_;
  std::map<int, std::shared_ptr<Stream>> defaults_;
  std::vector<std::shared_ptr<Stream>> busy_;
  uintptr_t created_ = 0;
  uint64_t uses_ = 0;
};

}  // namespace tandem::emulator
