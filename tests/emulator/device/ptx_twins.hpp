#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): as in math_intrinsics.hpp

#include <cstdint>
#include <type_traits>

#include "tests/emulator/device/calls.hpp"

// Part of the prelude: a twin of each function in kernels/cuda/ptx.cuh, which says what they do.

struct __half;

namespace tandem::cuda::ptx {

template <typename T>
void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
         emulator::Site site = emulator::Site::here()) {
  emulator::multiply_matrices(std::is_same_v<T, __half> ? CUDA_R_16F : CUDA_R_16BF, sum, a, b0, b1,
                              site);
}

inline void load_matrices(uint32_t (&to)[4], const void* row,
                          emulator::Site site = emulator::Site::here()) {
  emulator::load_matrices(to, row, false, site);
}

inline void load_matrices_transposed(uint32_t (&to)[4], const void* row,
                                     emulator::Site site = emulator::Site::here()) {
  emulator::load_matrices(to, row, true, site);
}

inline void copy_async(void* to, const void* from, bool wanted) {
  emulator::start_copy(to, from, 16, wanted);
}

inline void copy_word_async(void* to, const void* from, bool wanted) {
  emulator::start_copy(to, from, 4, wanted);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

inline uint4 load_once(const uint4* address) {
  using Whole [[gnu::vector_size(16)]] = uint32_t;  // one access to check, and not four
  const Whole run = *reinterpret_cast<const Whole*>(address);
  return {run[0], run[1], run[2], run[3]};
}

inline void prefetch(const void* from, int bytes) { emulator::check_prefetch(from, bytes); }

inline void let_next_kernel_start() { emulator::let_next_kernel_start(); }

inline void wait_for_earlier_kernels() { emulator::wait_for_earlier_kernels(); }

inline uint64_t global_time() { return emulator::global_time(); }

inline uint32_t permute_bytes(uint32_t bytes, uint32_t selector, uint32_t more = 0) {
  uint32_t permuted = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t digit = selector >> 4 * i;
    const uint32_t byte = (uint64_t{more} << 32 | bytes) >> 8 * (digit & 7) & 0xff;
    permuted |= ((digit & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return permuted;
}

template <typename T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return emulator::multiply_pairs(std::is_same_v<T, __half> ? CUDA_R_16F : CUDA_R_16BF, a, b);
}

inline float exp2(float x) { return x < -126 ? 0 : exp2f(x); }

}  // namespace tandem::cuda::ptx
