#include "runtime/device.hpp"

#include <algorithm>

#include "backend/cpu/cpu_backend.hpp"
#include "backend/cuda/cuda_backend.hpp"
#include "comm/host_communicator.hpp"
#include "comm/nccl/nccl_communicator.hpp"
#include "core/error.hpp"

namespace tandem {

DeviceChoice choose_device(const EngineOptions& options, Control& control) {
  if (options.device == Device::kCpu) return {false};
  if (options.dtype == Precision::kFloat32) {
    if (options.device == Device::kAuto) return {false, "float32 runs only there"};
    refuse("float32 runs only on the CPU; use --device cpu, or --dtype bfloat16 or float16");
  }

  CudaProbe probe;
  control.together([&] {
    const auto excused = control.progress().excused(kDriverStartSeconds);
    probe = probe_cuda();
    const bool needed = options.device == Device::kCuda;
    if (probe.state == CudaProbe::State::kUnusable) {
      fail(ErrorKind::kDevice, "{}; or use --device cpu", probe.reason);
    }
    if (probe.state == CudaProbe::State::kAbsent && needed) {
      refuse("--device cuda cannot be used: {}; or use --device cpu", probe.reason);
    }
  });
  const bool ready = probe.state == CudaProbe::State::kReady;
  const auto lacks = control.all_gather(ready ? "" : probe.reason);
  const auto with = std::ranges::find(lacks, "");
  const auto without = std::ranges::find_if(lacks, [](const auto& why) { return !why.empty(); });
  if (with != lacks.end() && without != lacks.end()) {
    fail(ErrorKind::kDevice, "{} has a GPU but {} has none: {}; or use --device cpu on all",
         control.describe(static_cast<int>(with - lacks.begin())),
         control.describe(static_cast<int>(without - lacks.begin())), *without);
  }
  return {ready, probe.reason};
}

std::unique_ptr<Backend> open_backend(bool cuda, DType type, int threads, Control& control,
                                      const Reporter& reporter) {
  std::unique_ptr<Backend> backend;
  control.together([&] {
    const auto excused = control.progress().excused(cuda ? kDriverStartSeconds : 0);
    backend = cuda ? make_cuda_backend(control.local_rank(), type)
                   : make_cpu_backend(threads, &control.progress(), type);
  });
  if (cuda && control.size() > 1) prepare_nccl(*backend, control, reporter);
  return backend;
}

ParallelFor loading_threads(Backend& backend, int threads) {
  if (backend.info().kind == "cpu") return parallel_on(threads_of(backend));
  return [pool = std::make_shared<ThreadPool>(threads, nullptr)](int64_t count, const auto& task) {
    parallel_on (*pool)(count, task);
  };
}

CommunicatorMaker communicator_maker(Backend& backend, Control& control, DType wire,
                                     Reporter reporter, CommunicatorUse use) {
  return [&backend, &control, wire, use,
          reporter = std::move(reporter)](const std::vector<int>& members) {
    if (backend.info().kind == "cuda") {
      return make_nccl_communicator(backend, control, members, use, reporter);
    }
    const auto ahead = [&backend] { return read_ahead(backend); };
    const DType type = use == CommunicatorUse::kInt8Collectives ? DType::kInt8 : wire;
    return members.size() > 1 ? make_host_communicator(control, members, type, ahead) : nullptr;
  };
}

}  // namespace tandem
