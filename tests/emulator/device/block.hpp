#pragma once

#include <fmt/format.h>

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "tests/emulator/device/async_copies.hpp"
#include "tests/emulator/device/calls.hpp"
#include "tests/emulator/device/device_races.hpp"
#include "tests/emulator/device/shared_memory.hpp"
#include "tests/emulator/memory.hpp"
#include "tests/emulator/random.hpp"
#include "tests/emulator/tally.hpp"

namespace tandem::emulator {

struct Launch {
  KernelCall call;
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  int device = 0;
  bool early = false;  // whether it may start beside earlier kernels
};

/// Runs the blocks one by one in shuffled order, each thread on a fibre.
void run_kernel(const Launch& launch, const Memory& memory, Random& random);

/// What the access checks need to know of the CUDA thread that is running.
struct RunningThread {
  const Launch* launch = nullptr;  // null while host code runs
  const Memory* memory = nullptr;
  SharedMemory* shared = nullptr;
  DeviceRaces* races = nullptr;
  unsigned index = 0;  // within the block
  std::span<const std::byte> stack;
  AsyncCopies* copies = nullptr;
  bool early = false;                 // until it has waited for earlier kernels
  const void* instruction = nullptr;  // of the access being checked
};

extern constinit thread_local RunningThread running;
/// Under the driver's lock, as kernels run.
extern constinit KernelWork kernel_work;

/// What each lane brings to an instruction of the whole warp.
using LaneOperands = std::array<void*, kWarpSize>;
using WarpInstruction = void (*)(const LaneOperands& lanes);

/// Waits for all 32 lanes, which must be at the same instruction, and runs it once for them all.
void whole_warp_instruction(WarpInstruction instruction, void* operands, Site site);

enum class Space { kShared, kGlobal };

/// Checks the access of the instruction called `name` to aligned `bytes`, which must be in
/// `space`.
void check_run(const char* name, const void* address, Space space, AccessKind kind,
               const void* instruction, size_t bytes = 16);

/// An address within the call that returns to `return_address`.
inline const void* call_before(const void* return_address) {
  return static_cast<const std::byte*>(return_address) - 1;
}

/// Whether `address` lies in threadIdx or its like, which are thread-local but not shared memory.
bool is_built_in_variable(const void* address);

/// Names the running kernel, block and thread. The access checks are off from here on.
std::string stop_running_thread();

[[noreturn]] void abort_kernel(const std::string& thread, const std::string& deed);

/// Faults with a sentence whose subject is the running thread.
template <typename... Args>
[[noreturn, gnu::noinline, gnu::cold]] void kernel_fault(fmt::format_string<Args...> deed,
                                                         Args... args) {
  const std::string thread = stop_running_thread();
  abort_kernel(thread, fmt::format(deed, std::move(args)...));
}

}  // namespace tandem::emulator
