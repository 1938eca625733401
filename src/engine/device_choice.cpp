#include "engine/device_choice.hpp"

#include <algorithm>

#include "backend/cuda/cuda_backend.hpp"
#include "base/error.hpp"

namespace tandem {

DeviceChoice choose_device(const EngineOptions& options, Control& control) {
  if (options.device == Device::kCpu) return {false};
  if (options.dtype == Precision::kFloat32) {
    if (options.device == Device::kAuto) return {false, "float32 runs only there"};
    refuse("float32 runs only on the CPU; use --device cpu, or --dtype bfloat16 or float16");
  }

  CudaProbe probe;
  control.together([&] {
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

}  // namespace tandem
