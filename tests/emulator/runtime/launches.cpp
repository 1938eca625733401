// The runtime's calls about kernels.

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "tests/emulator/device/block.hpp"
#include "tests/emulator/machine.hpp"
#include "tests/emulator/runtime/handles.hpp"

namespace tandem::emulator {
namespace {

constexpr int kOldestArchitecture = 80;
constexpr std::chrono::milliseconds kSlowKernel{10};

bool fits(dim3 shape, uint3 limit) {
  return shape.x >= 1 && shape.y >= 1 && shape.z >= 1 && shape.x <= limit.x && shape.y <= limit.y &&
         shape.z <= limit.z;
}

cudaError_t check_limits(const Launch& launch, size_t shared_bytes_allowed) {
  const auto refuse = [&](cudaError_t status, const std::string& reason) {
    return reject(status, "cannot launch {}\n  in {}", reason, source_of(launch.call.kernel));
  };
  const dim3 grid = launch.grid;
  const dim3 block = launch.block;
  if (compute_capability() < kOldestArchitecture) return cudaErrorNoKernelImageForDevice;
  if (!fits(grid, kMaxGrid)) {
    return refuse(cudaErrorInvalidConfiguration,
                  fmt::format("a grid of {} x {} x {} blocks", grid.x, grid.y, grid.z));
  }
  if (!fits(block, kMaxBlock) || block.x * block.y * block.z > kMaxThreadsPerBlock) {
    return refuse(cudaErrorInvalidConfiguration,
                  fmt::format("a block of {} x {} x {} threads", block.x, block.y, block.z));
  }
  if (launch.shared_bytes > shared_bytes_allowed) {
    return refuse(cudaErrorInvalidValue,
                  fmt::format("{} bytes of dynamic shared memory, as the kernel is allowed {}",
                              launch.shared_bytes, shared_bytes_allowed));
  }
  return cudaSuccess;
}

bool starts_early(const cudaLaunchConfig_t& config) {
  if (config.numAttrs == 0) return false;
  if (config.numAttrs > 1 ||
      config.attrs->id != cudaLaunchAttributeProgrammaticStreamSerialization) {
    fault("this launch attribute is not emulated");
  }
  if (compute_capability() < 90) fault("a kernel cannot start early before sm_90");
  return config.attrs->val.programmaticStreamSerializationAllowed != 0;
}

/// Whether `variable` holds a part of the name of `kernel`. The caller holds the Driver.
bool is_named_in(const char* variable, const void* kernel) {
  const char* wanted = std::getenv(variable);
  if (wanted == nullptr || *wanted == '\0') return false;
  static std::map<const void*, std::string> sources;
  if (!sources.contains(kernel)) sources[kernel] = source_of(kernel);
  return sources[kernel].find(wanted) != std::string::npos;
}

}  // namespace

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, const KernelCall& call) {
  Driver driver;
  const std::shared_ptr<Stream> stream = stream_for("a launch", driver, config.stream);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  driver.make_room(stream);

  Launch launch{call,           config.gridDim,      config.blockDim, config.dynamicSmemBytes,
                stream->device, starts_early(config)};
  const auto allowed =
      driver->shared_bytes_allowed.try_emplace({stream->device, call.kernel}, kSharedBytes).first;
  if (const cudaError_t status = check_limits(launch, allowed->second); status != cudaSuccess) {
    return remember(status);
  }

  const auto* bytes = static_cast<const std::byte*>(call.closure);
  const auto closure = std::make_shared<std::vector<std::byte>>(bytes, bytes + call.closure_bytes);
  launch.call.closure = closure->data();
  ++(stream->urgent ? driver->tally.urgent_launches : driver->tally.launches);
  driver->tally.most_shared_bytes =
      std::max<int64_t>(driver->tally.most_shared_bytes, launch.shared_bytes);
  if (is_named_in("TANDEM_EMULATOR_BROKEN", call.kernel)) return cudaSuccess;
  if (is_named_in("TANDEM_EMULATOR_REFUSED", call.kernel)) {
    return remember(cudaErrorInvalidConfiguration);
  }
  driver->streams.submit(stream, [launch, closure, urgent = stream->urgent, &machine = *driver] {
    const Trouble now = urgent ? Trouble::kNone : trouble();
    if (now == Trouble::kHung) return false;
    if (now == Trouble::kSlow) std::this_thread::sleep_for(kSlowKernel);
    if (now == Trouble::kSlower) std::this_thread::sleep_for(5 * kSlowKernel);
    run_kernel(launch, machine.memory, machine.random);
    return true;
  });
  return cudaSuccess;
}

}  // namespace tandem::emulator

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = tandem::emulator::compute_capability();
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  using namespace tandem::emulator;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) {
    fault("function attribute {} is not emulated", int{attribute});
  }
  if (static_cast<size_t>(value) > kSharedBytesOptIn) {
    return remember(reject(cudaErrorInvalidValue,
                           "a block can have {} bytes of shared memory, not {}", kSharedBytesOptIn,
                           value));
  }
  Driver()->shared_bytes_allowed[{Driver::device(), kernel}] = value;
  return cudaSuccess;
}
