#include "comm/nccl/nccl_group.hpp"

#include <algorithm>
#include <future>
#include <optional>
#include <thread>

#include "backend/cuda/cuda_error.hpp"
#include "base/error.hpp"
#include "comm/agreement.hpp"
#include "comm/nccl/nccl_api.hpp"
#include "comm/nccl/nccl_environment.hpp"
#include "comm/nccl/nccl_network.hpp"

namespace tandem {
namespace {

// Starting on a host with eight GPUs and a cold disk can take a minute.
constexpr Seconds kStartUpDeadline{120};
constexpr Seconds kShutDownDeadline{5};
constexpr Seconds kSpin{0.001};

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

ncclDataType_t nccl_type(DType type) {
  if (type == DType::kFloat32) return ncclFloat32;
  return type == DType::kBFloat16 ? ncclBfloat16 : ncclFloat16;
}

class NcclGroup final : public Group {
 public:
  NcclGroup(Backend& backend, const NcclApi& api)
      : api_(api),
        type_(backend.info().activation_type),
        stream_(static_cast<cudaStream_t>(backend.native_stream())) {
    // Asking the backend for its stream has made its GPU current.
    cuda::check(cudaGetDevice(&gpu_index_), "name the current GPU");
  }

  ~NcclGroup() override {
    shut_down(api_.destroy);
    if (shutdown_.valid()) shutdown_.wait_for(kShutDownDeadline);
  }

  /// Returns false if some rank has not joined by the deadline.
  bool join(const ncclUniqueId& id, int rank, int size, Seconds deadline) {
    std::future<ncclComm_t> joined = run_aside(gpu_index_, [api = api_, id, rank, size] {
      ncclComm_t comm = nullptr;
      api.check(api.init_rank(&comm, size, id, rank), "connect the ranks");
      return comm;
    });
    const auto ready = [&] { return joined.wait_for(Seconds(0)) == std::future_status::ready; };
    if (!poll_until(ready, kSpin, deadline)) return false;
    comm_ = joined.get();
    return true;
  }

  DType sum_type() const override { return type_; }

  void all_reduce(TensorView sum) override {
    if (sum.empty()) return;
    api_.check(api_.all_reduce(sum.data, sum.data, sum.rows * sum.cols, nccl_type(sum.type),
                               ncclSum, comm_, stream_),
               "start an all-reduce");
  }

  void all_gather(const void* mine, void* all, size_t bytes) override {
    if (bytes == 0) return;
    api_.check(api_.all_gather(mine, all, bytes, ncclInt8, comm_, stream_), "start an all-gather");
  }

  void send(const void* data, size_t bytes, int member) override {
    api_.check(api_.send(data, bytes, ncclInt8, member, comm_, stream_), "start a send");
  }

  void receive(void* data, size_t bytes, int member) override {
    api_.check(api_.receive(data, bytes, ncclInt8, member, comm_, stream_), "start a receive");
  }

  void check() override {
    if (comm_ == nullptr) return;
    ncclResult_t state = ncclSuccess;
    api_.check(api_.get_async_error(comm_, &state), "report its state");
    api_.check(state, "finish a collective");
  }

  /// Aborting also ends the kernels that wait for a peer, which frees the backend's stream.
  void abandon() override { shut_down(api_.abort); }

 private:
  void shut_down(ncclResult_t (*end)(ncclComm_t)) noexcept {
    if (comm_ == nullptr) return;
    try {
      shutdown_ = run_aside(gpu_index_, [end, comm = comm_] { return end(comm); });
    } catch (const std::exception&) {
      // With no thread to spare, leaking the communicator is better than a wait without end.
    }
    comm_ = nullptr;
  }

  NcclApi api_;
  DType type_;
  cudaStream_t stream_;
  int gpu_index_ = 0;
  ncclComm_t comm_ = nullptr;
  std::future<ncclResult_t> shutdown_;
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

/// Sends a one from the last rank to all, so that a link that connects but carries nothing shows
/// before the model loads. Returns false if it has not arrived by the deadline.
bool warm_up(Backend& backend, Group& group, bool is_last, Seconds deadline) {
  const DType type = group.sum_type();
  const Buffer device = backend.allocate(size_of(type));
  const Buffer host = backend.allocate_staging(size_of(type));
  float value = is_last ? 1 : 0;
  convert(&value, DType::kFloat32, host.get(), type, 1);
  backend.upload(device.get(), host.get(), size_of(type));
  group.all_reduce(TensorView::dense(device.get(), type, 1, 1));
  backend.download(host.get(), device.get(), size_of(type));

  const Fence fence = backend.fence();
  const auto arrived = [&] {
    group.check();
    return backend.reached(fence);
  };
  // On failure, abandon before the buffers are freed, as that waits for the stream.
  try {
    if (!poll_until(arrived, kSpin, deadline)) {
      group.abandon();
      return false;
    }
  } catch (const Error&) {
    group.abandon();
    throw;
  }

  convert(host.get(), type, &value, DType::kFloat32, 1);
  if (value != 1) {
    fail(ErrorKind::kDevice,
         "NCCL's first all-reduce gave {} in place of 1; retry with NCCL_P2P_DISABLE=1", value);
  }
  return true;
}

/// Runs `step` on every rank. One rank's failure makes the others time out, so failures are shared
/// first: they are the cause.
void together_in_time(Control& control, Seconds deadline, std::string_view action,
                      const std::function<bool()>& step) {
  bool in_time = false;
  control.together([&] { in_time = step(); });
  control.together([&] {
    if (in_time) return;
    fail(ErrorKind::kRank,
         "NCCL could not {} within {:.0f} s; check the firewall and the interface in "
         "NCCL_SOCKET_IFNAME, and rerun with NCCL_DEBUG=INFO",
         action, deadline.count());
  });
}

}  // namespace

std::string nccl_version() { return "NCCL " + NcclApi::load().version(); }

void prepare_nccl(const Backend& backend, Control& control, const Reporter& reporter) {
  set_nccl_defaults();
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

std::unique_ptr<Group> make_nccl_group(Backend& backend, Control& control,
                                       const std::vector<int>& members, const Reporter& reporter) {
  const Vitals::Excused excused(Vitals::kIndefinitely);  // each phase has its own deadline
  const auto size = static_cast<int>(members.size());
  const auto self = static_cast<int>(std::ranges::find(members, control.rank()) - members.begin());
  std::unique_ptr<NcclGroup> group;
  ncclUniqueId id{};
  std::vector<Setting> versions;
  control.together([&] {
    if (size == 1) return;
    const NcclApi api = NcclApi::load();
    versions = {{"NCCL's version", api.version()}};
    group = std::make_unique<NcclGroup>(backend, api);
    if (self == 0) api.check(api.get_unique_id(&id), "open its first socket");
  });
  require_agreement(control, versions, "install the same one on every host");
  const auto ids = control.all_gather({id.internal, sizeof(id.internal)});
  ids[members.front()].copy(id.internal, sizeof(id.internal));

  const Seconds deadline = std::max(kStartUpDeadline, control.stall_timeout());
  try {
    together_in_time(control, deadline, "connect the ranks",
                     [&] { return !group || group->join(id, self, size, deadline); });
    together_in_time(control, deadline, "finish its first all-reduce", [&] {
      return !group || warm_up(backend, *group, self == size - 1, deadline);
    });
  } catch (const Error&) {
    if (group) group->abandon();
    throw;
  }
  const auto elsewhere = [&](int rank) {
    return control.host(rank) != control.host(control.rank());
  };
  if (std::ranges::any_of(members, elsewhere) && control.local_rank() == 0) {
    report_nccl_network(captured_nccl_log(), has_active_infiniband(), control.rank() == 0,
                        reporter);
  }
  return group;
}

}  // namespace tandem
