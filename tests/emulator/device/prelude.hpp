#pragma once

// Included ahead of every kernel source, in place of all that nvcc builds in.

// The toolkit's headers keep these definitions. `flatten` exposes each copy of a struct to the
// access checks, which do not see arguments and results. Shared memory is recognised at run time
// as the thread-local storage that a kernel touches.
#define __global__ __attribute__((flatten))
#define __shared__ thread_local

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "tests/emulator/device/calls.hpp"

#undef __launch_bounds__
#define __launch_bounds__(...)

// Constant for the life of a fibre. block.cpp defines them, and sets them at each switch.
extern "C" {
extern constinit thread_local const uint3 threadIdx, blockIdx;
extern constinit thread_local const dim3 blockDim, gridDim;
}
inline constexpr int warpSize = 32;

namespace tandem::cuda {
extern constinit thread_local uint4 dynamic_shared_memory[];
}

// Kernels are compiled with -fsanitize=thread,alignment,bounds only for the calls that it inserts.
// These aliases, local to the object file, send them to access_checks.cpp and not to a sanitizer.
asm(R"(
  .irp size, 1, 2, 4, 8, 16, _range
  .set __tsan_read\size, tandem_emulator_read\size
  .set __tsan_write\size, tandem_emulator_write\size
  .endr
  .irp event, init, func_entry, func_exit, vptr_update
  .set __tsan_\event, tandem_emulator_ignore
  .endr
  .set __ubsan_handle_type_mismatch_v1_abort, tandem_emulator_misaligned
  .set __ubsan_handle_out_of_bounds_abort, tandem_emulator_bad_index
  .set memcpy, tandem_emulator_memmove
  .set memmove, tandem_emulator_memmove
  .set memset, tandem_emulator_memset
)");

namespace tandem::emulator {

template <typename... Params>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                          std::type_identity_t<Params>... args) {
  static_assert((std::is_trivially_copyable_v<Params> && ...), "arguments are copied as bytes");
  const auto closure = [kernel, args...] { kernel(args...); };
  const auto run = [](const void* copy) { (*static_cast<const decltype(closure)*>(copy))(); };
  return enqueue_kernel(*config,
                        {reinterpret_cast<const void*>(kernel), run, &closure, sizeof closure});
}

}  // namespace tandem::emulator

// The toolkit offers this overload to nvcc only.
template <typename... Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params...), cudaFuncAttribute attribute,
                                 int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

// The runtime's own version erases the argument types, which only nvcc's stubs could restore.
#define cudaLaunchKernelEx ::tandem::emulator::launch_kernel

#include "tests/emulator/device/math_intrinsics.hpp"
#include "tests/emulator/device/ptx_twins.hpp"
#include "tests/emulator/device/sync_intrinsics.hpp"
