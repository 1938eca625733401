#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "tests/emulator/device/calls.hpp"
#include "tests/emulator/device/shared_memory.hpp"
#include "tests/emulator/memory.hpp"
#include "tests/emulator/random.hpp"

namespace tandem::emulator {

struct Launch {
  KernelCall call;
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  int device = 0;
};

/// Runs the blocks one by one in shuffled order, each thread on a fibre.
void run_kernel(const Launch& launch, const Memory& memory, Random& random);

/// What the access checks need to know of the CUDA thread that is running.
struct RunningThread {
  const Launch* launch = nullptr;  // null while host code runs
  const Memory* memory = nullptr;
  SharedMemory* shared = nullptr;
  unsigned index = 0;  // within the block
  std::span<const std::byte> stack;
  const void* instruction = nullptr;  // of the access being checked
};

extern constinit thread_local RunningThread running;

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
