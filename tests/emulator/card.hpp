#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

// The emulated hardware. The functions read the environment at each call, so that a test can
// change cards without starting a process.

namespace tandem::emulator {

inline constexpr int kMultiprocessors = 4;
inline constexpr unsigned kWarpSize = 32;
inline constexpr unsigned kMaxThreadsPerBlock = 1024;
inline constexpr uint3 kMaxBlock{1024, 1024, 64};
inline constexpr uint3 kMaxGrid{0x7fff'ffff, 65535, 65535};
inline constexpr size_t kSharedBytes = size_t{48} << 10;
inline constexpr size_t kSharedBytesOptIn = size_t{99} << 10;  // sm_86's, the least from sm_80 on

size_t memory_bytes();
int compute_capability();  // 80 for sm_80
size_t shared_bytes_per_sm();
bool is_integrated();
/// As under Slurm with cgroups: each rank of a host sees only a GPU of its own.
bool is_confined();
/// How much work a stream takes before a launch blocks. With a limit, work also runs unpolled.
std::optional<size_t> queue_limit();
int driver_version();  // 12040 for CUDA 12.4; 0 where there is no driver
bool protection_keys_allowed();
uint64_t order_seed();

enum class Trouble { kNone, kHung, kSlow, kSlower, kNcclHung };
/// What a test has written to this rank's file, whose name begins with TANDEM_EMULATOR_TROUBLE.
Trouble trouble();

/// The physical number of each device that CUDA_VISIBLE_DEVICES leaves, by ordinal.
std::vector<int> visible_devices();

/// What any first call into the runtime would return on this machine.
cudaError_t start_up_status();

cudaUUID_t uuid_of(int physical_device);
int pci_bus_of(int physical_device);

}  // namespace tandem::emulator
