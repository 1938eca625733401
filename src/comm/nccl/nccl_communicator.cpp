#include "comm/nccl/nccl_communicator.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <optional>
#include <thread>

#include "backend/cuda/cuda_error.hpp"
#include "backend/cuda/queue.hpp"
#include "comm/control.hpp"
#include "comm/nccl/exchange.hpp"
#include "comm/nccl/nccl_api.hpp"
#include "comm/nccl/nccl_environment.hpp"
#include "comm/nccl_settings.hpp"
#include "core/error.hpp"

namespace tandem {
namespace {

constexpr Seconds kShutDownDeadline{5};
constexpr Seconds kSpin{0.001};
/// For a call that has begun to return, unless it is blocked, and for the other ranks to hear of
/// the fault before aborted kernels send them wrong values.
constexpr Seconds kAbortDelay{0.3};
constexpr std::string_view kHop = "send from one pipeline stage to the next";
constexpr std::string_view kRingHop = "send from each rank to the next, for --wire-dtype int8";

/// Runs an NCCL call that never returns if a peer is gone. The caller may stop waiting, so `call`
/// must own all that it uses.
template <typename Call>
auto run_aside(int gpu_index, Call call) {
  std::packaged_task<decltype(call())()> task([gpu_index, call = std::move(call)] {
    cuda::check(cudaSetDevice(gpu_index), "open the GPU");
    return call();
  });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

/// False if `result` is not there by the deadline.
bool arrives(const auto& result, Seconds deadline) {
  const auto ready = [&] { return result.wait_for(Seconds(0)) == std::future_status::ready; };
  return poll_until(ready, kSpin, deadline);
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Backend& backend, Control& control, NcclApi api, std::vector<int> members,
                   bool int8)
      : api_(std::move(api)),
        members_(std::move(members)),
        self_(static_cast<int>(std::ranges::find(members_, control.rank()) - members_.begin())),
        timeline_(*backend.timeline()),
        type_(backend.info().activation_type),
        int8_(int8),
        stream_(static_cast<cudaStream_t>(backend.native_stream())) {
    // Asking the backend for its stream has made its GPU current.
    cuda::check(cudaGetDevice(&gpu_index_), "name the current GPU");
    // The engine's thread may be blocked in a launch, behind a collective whose peer is gone.
    watch_ = control.on_giving_up([this] { abandon(); });
  }

  ~NcclCommunicator() override {
    watch_.reset();
    shut_down(api_.destroy, Seconds::zero());
    if (shutdown_.valid()) shutdown_.wait_for(kShutDownDeadline);
  }

  bool is_first() const { return self_ == 0; }
  bool is_last() const { return self_ == std::ssize(members_) - 1; }

  /// Returns false if some rank has not joined by the deadline.
  bool join(const ncclUniqueId& id, Seconds deadline) {
    std::future<ncclComm_t> joined =
        run_aside(gpu_index_, [api = api_, id, rank = self_, size = members_.size()] {
          return api.connect(id, rank, static_cast<int>(size));
        });
    if (!arrives(joined, deadline)) return false;
    comm_ = joined.get();
    return true;
  }

  /// Enqueues the passing of `data` from the first member to the last, and in a `ring` back to the
  /// first. NCCL connects two ranks in their first send and receive, which block. Returns false if
  /// they still do at the deadline.
  bool pass_along(void* data, size_t bytes, bool ring, Seconds deadline) {
    const auto size = static_cast<int>(members_.size());
    const std::string_view action = ring ? kRingHop : kHop;
    std::future<void> queued =
        run_aside(gpu_index_, [=, api = api_, comm = comm(), self = self_, stream = stream_] {
          const auto receive = [&] {
            const int from = (self + size - 1) % size;
            api.check(api.receive(data, bytes, ncclInt8, from, comm, stream), action);
          };
          if (self > 0) receive();
          if (ring || self < size - 1) {
            api.check(api.send(data, bytes, ncclInt8, (self + 1) % size, comm, stream), action);
          }
          if (ring && self == 0) receive();
        });
    if (!arrives(queued, deadline)) return false;
    queued.get();
    return true;
  }

  DType reduce_type() const override { return type_; }

  void all_reduce(TensorView partial) override {
    if (partial.empty()) return;
    timeline_.mark(Activity::kCollective);
    exchange_on(stream_).all_reduce(partial);
    timeline_.mark(Activity::kComputing);
  }

  void use_scratch(std::span<std::byte> device) override { scratch_ = device; }

  void begin_reduce(TensorView partial) override {
    const size_t half = open_.empty() ? 0 : 1 - open_.back().half;
    cuda::order(stream_, forked_, beside_.get());
    std::byte* scratch = scratch_.data() + half * scratch_.size() / 2;
    open_.push_back({exchange_on(beside_.get()).reduce(partial, int8_, scratch), half});
    cuda::check(cudaEventRecord(reduced_[half].get(), beside_.get()), "record an event");
  }

  /// Of one that was begun, the marks time only what the other work has not hidden.
  Addends finish_reduce(TensorView partial) override {
    timeline_.mark(Activity::kCollective);
    Addends result = partial;
    if (open_.empty()) {
      result = exchange_on(stream_).reduce(partial, int8_, scratch_.data());
    } else {
      result = open_.front().result;
      cuda::check(cudaStreamWaitEvent(stream_, reduced_[open_.front().half].get(), 0),
                  "wait for an event");
      open_.pop_front();
    }
    timeline_.mark(Activity::kComputing);
    return result;
  }

  void all_gather(const void* mine, void* all, size_t bytes) override {
    if (bytes == 0) return;
    marked(Activity::kCollective, -1, "start an all-gather",
           [&] { return api_.all_gather(mine, all, bytes, ncclInt8, comm(), stream_); });
  }

  // These two are marked even with no rows, as DeviceTimes matches the ranks' marks one to one.

  void reduce_scatter(TensorView partial, std::span<const Range> shares) override {
    timeline_.mark(Activity::kCollective);
    exchange_on(stream_).reduce_scatter(partial, shares, int8_, scratch_.data());
    timeline_.mark(Activity::kComputing);
  }

  void all_gather_rows(TensorView rows, std::span<const Range> shares) override {
    timeline_.mark(Activity::kCollective);
    exchange_on(stream_).all_gather_rows(rows, shares, int8_, scratch_.data());
    timeline_.mark(Activity::kComputing);
  }

  void send(const void* data, size_t bytes, int member) override {
    marked(Activity::kSending, members_[member], "start a send",
           [&] { return api_.send(data, bytes, ncclInt8, member, comm(), stream_); });
  }

  void receive(void* data, size_t bytes, int member) override {
    marked(Activity::kReceiving, members_[member], "start a receive",
           [&] { return api_.receive(data, bytes, ncclInt8, member, comm(), stream_); });
  }

  void check() override {
    ncclResult_t state = ncclSuccess;
    api_.check(api_.get_async_error(comm(), &state), "report its state");
    api_.check(state, "finish a collective");
  }

  /// From any thread. Aborting also ends the kernels that wait for a peer, which frees the
  /// backend's stream.
  void abandon() override { shut_down(api_.abort, kAbortDelay); }

 private:
  /// An all-reduce under way beside the backend's stream.
  struct Open {
    Addends result;
    size_t half;  // of the scratch
  };

  Exchange exchange_on(cudaStream_t stream) const {
    return {api_, comm(), stream, self_, static_cast<int>(members_.size())};
  }

  ncclComm_t comm() const {
    ncclComm_t comm = comm_;
    if (comm == nullptr) fail(ErrorKind::kRank, "NCCL was shut down after a fault");
    return comm;
  }

  void marked(Activity activity, int peer, std::string_view action, const auto& call) {
    timeline_.mark(activity, peer);
    api_.check(call(), action);
    timeline_.mark(Activity::kComputing);
  }

  void shut_down(ncclResult_t (*end)(ncclComm_t), Seconds delay) noexcept {
    ncclComm_t comm = comm_.exchange(nullptr);
    if (comm == nullptr) return;
    try {
      shutdown_ = run_aside(gpu_index_, [=] {
        std::this_thread::sleep_for(delay);
        return end(comm);
      });
    } catch (const std::exception&) {
      // With no thread to spare, leaking the communicator is better than a wait without end.
    }
  }

  NcclApi api_;
  std::vector<int> members_;
  int self_;
  Timeline& timeline_;
  DType type_;
  bool int8_;
  cudaStream_t stream_;
  cuda::Stream beside_ = cuda::make_urgent_stream();
  cuda::Event forked_ = cuda::make_event();
  std::array<cuda::Event, 2> reduced_{cuda::make_event(), cuda::make_event()};
  std::span<std::byte> scratch_;
  std::deque<Open> open_;
  int gpu_index_ = 0;
  std::atomic<ncclComm_t> comm_ = nullptr;
  std::future<ncclResult_t> shutdown_;
  std::shared_ptr<void> watch_;
};

/// Two ranks that use the same GPU, if there are any. Collective.
std::optional<std::pair<int, int>> find_shared_gpu(const Backend& backend, Control& control) {
  const std::vector<std::string> ids = control.all_gather(backend.info().id);
  for (int second = 1; second < control.size(); ++second) {
    for (int first = 0; first < second; ++first) {
      if (ids[first] == ids[second] && control.host(first) == control.host(second)) {
        return std::pair(first, second);
      }
    }
  }
  return std::nullopt;
}

/// Whether every member ends up with the 1 that only a member that `has_it` begins with, so that a
/// link that connects but carries nothing shows before the model loads. Returns false if `enqueue`
/// does, or if the value has not arrived by the deadline.
bool warm_up(Backend& backend, Communicator& group, bool has_it, Seconds deadline,
             std::string_view remedy, const std::function<bool(TensorView)>& enqueue) {
  const DType type = group.reduce_type();
  const Buffer device = backend.allocate(size_of(type));
  const Buffer host = backend.allocate_staging(size_of(type));
  float value = has_it ? 1 : 0;
  convert(&value, DType::kFloat32, host.get(), type, 1);
  backend.upload(device.get(), host.get(), size_of(type));

  const auto arrives_in_time = [&] {
    if (!enqueue(TensorView::dense(device.get(), type, 1, 1))) return false;
    backend.download(host.get(), device.get(), size_of(type));
    const Fence fence = backend.fence();
    const auto arrived = [&] {
      group.check();
      return backend.reached(fence);
    };
    return poll_until(arrived, kSpin, deadline);
  };
  // On failure, abandon before the buffers are freed, as that waits for the stream.
  try {
    if (!arrives_in_time()) {
      group.abandon();
      return false;
    }
  } catch (const Error&) {
    group.abandon();
    throw;
  }

  convert(host.get(), type, &value, DType::kFloat32, 1);
  if (value != 1) fail(ErrorKind::kDevice, "NCCL delivered {} in place of 1; {}", value, remedy);
  return true;
}

}  // namespace

std::string nccl_version() { return "NCCL " + NcclApi::load().version(); }

void prepare_nccl(const Backend& backend, Control& control, const Reporter& reporter) {
  try {
    set_nccl_defaults(NcclApi::load());
  } catch (const Error&) {
    // Replicas of one rank need no NCCL. A group that does will say what is wrong with it.
  }
  if (const auto sharing = find_shared_gpu(backend, control)) {
    pose_as_separate_host(control.host(control.rank()), control.rank());
    if (control.rank() == 0) {
      reporter.log(LogLevel::kWarning,
                   "ranks {} and {} share a GPU on {}, so they take turns on it and talk through "
                   "sockets, which is slow; for speed, start one rank for each GPU",
                   sharing->first, sharing->second, control.host(sharing->first));
    }
  }
}

std::unique_ptr<Communicator> make_nccl_communicator(Backend& backend, Control& control,
                                                     const std::vector<int>& members,
                                                     CommunicatorUse use, const Reporter& reporter,
                                                     Seconds deadline) {
  const auto excused = control.progress().excused();  // each phase has its own deadline
  std::vector<std::string> hosts(members.size());
  std::ranges::transform(members, hosts.begin(), [&](int rank) { return control.host(rank); });
  const std::string remedy = nccl_remedy(hosts);
  std::unique_ptr<NcclCommunicator> group;
  ncclUniqueId id{};
  std::vector<Setting> versions;
  control.together([&] {
    if (members.size() == 1) return;
    NcclApi api = NcclApi::load();
    api.remedy = remedy;
    versions = {{"NCCL's version", api.version()}};
    group = std::make_unique<NcclCommunicator>(backend, control, api, members,
                                               use == CommunicatorUse::kInt8Collectives);
    if (group->is_first()) api.check(api.get_unique_id(&id), "open its first socket");
  });
  require_agreement(control, versions, "install the same one on every host");
  const auto ids = control.all_gather({id.internal, sizeof(id.internal)});
  ids[members.front()].copy(id.internal, sizeof(id.internal));

  deadline = std::max(deadline, control.stall_timeout());
  // One rank's failure makes the others time out, so failures are shared first: they are the cause.
  const auto together_in_time = [&](std::string_view action, const std::function<bool()>& step) {
    bool in_time = false;
    control.together([&] { in_time = !group || step(); });
    control.together([&] {
      if (in_time) return;
      fail(ErrorKind::kRank, "NCCL could not {} within {:.0f} s; {}", action, deadline.count(),
           remedy);
    });
  };
  try {
    together_in_time("connect the ranks", [&] { return group->join(id, deadline); });
    together_in_time("finish its first all-reduce", [&] {
      return warm_up(backend, *group, group->is_last(), deadline, remedy, [&](TensorView value) {
        group->all_reduce(value);
        return true;
      });
    });
    // Every rank takes this step, as only some groups may span hosts.
    const bool ring = use == CommunicatorUse::kInt8Collectives && members.size() > 2;
    together_in_time(ring ? kRingHop : kHop, [&] {
      if (!ring && use != CommunicatorUse::kPipeline) return true;
      return warm_up(backend, *group, group->is_first(), deadline, remedy, [&](TensorView value) {
        return group->pass_along(value.data, value.row_bytes(), ring, deadline);
      });
    });
  } catch (const Error&) {
    if (group) group->abandon();
    throw;
  }
  if (std::ranges::count(hosts, hosts[0]) < std::ssize(hosts) && control.local_rank() == 0) {
    report_nccl_network(captured_nccl_log(), has_active_infiniband(), control.rank() == 0,
                        reporter);
  }
  return group;
}

}  // namespace tandem
