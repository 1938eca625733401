#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "tests/emulator/device/calls.hpp"

// Part of the prelude: barriers, warp operations and atomics.

namespace tandem::emulator::intrinsics {

template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 8, uint64_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>;

template <typename T>
T read_lane(unsigned mask, T value, unsigned source_lane, Site site) {
  const uint64_t result =
      warp_collective(WarpOp::kShuffle, mask, std::bit_cast<BitsOf<T>>(value), source_lane, site);
  return std::bit_cast<T>(static_cast<BitsOf<T>>(result));
}

inline void __syncthreads(Site site = Site::here()) { block_barrier(false, site); }

inline int __syncthreads_count(int predicate, Site site = Site::here()) {
  return block_barrier(predicate != 0, site);
}

inline int __syncthreads_or(int predicate, Site site = Site::here()) {
  return block_barrier(predicate != 0, site) != 0;
}

inline int __syncthreads_and(int predicate, Site site = Site::here()) {
  return block_barrier(predicate == 0, site) == 0;
}

inline void __syncwarp(unsigned mask = ~0U, Site site = Site::here()) {
  warp_collective(WarpOp::kSync, mask, 0, 0, site);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, unsigned source, int width = 32, Site site = Site::here()) {
  return read_lane(mask, value, lane_index() / width * width + source % width, site);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32, Site site = Site::here()) {
  const unsigned lane = lane_index();
  return read_lane(mask, value, lane % width >= delta ? lane - delta : lane, site);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32,
                   Site site = Site::here()) {
  const unsigned lane = lane_index();
  const bool inside = lane % width + delta < static_cast<unsigned>(width);
  return read_lane(mask, value, inside ? lane + delta : lane, site);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flip, int width = 32, Site site = Site::here()) {
  const unsigned lane = lane_index();
  const unsigned source = lane ^ (flip % 32);
  return read_lane(mask, value, source / width <= lane / width ? source : lane, site);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, Site site = Site::here()) {
  return static_cast<unsigned>(warp_collective(WarpOp::kBallot, mask, predicate != 0, 0, site));
}

inline int __any_sync(unsigned mask, int predicate, Site site = Site::here()) {
  return __ballot_sync(mask, predicate, site) != 0;
}

inline int __all_sync(unsigned mask, int predicate, Site site = Site::here()) {
  return __ballot_sync(mask, predicate, site) == mask;
}

template <typename T>
unsigned __match_any_sync(unsigned mask, T value, Site site = Site::here()) {
  return static_cast<unsigned>(
      warp_collective(WarpOp::kMatch, mask, std::bit_cast<BitsOf<T>>(value), 0, site));
}

// One fibre runs at a time, so memory is always in order and a plain update is atomic.

template <typename T>
using Operand = std::type_identity_t<T>;

/// Hidden from the checks of ordinary accesses, which would see a race.
template <typename T, typename Change>
__attribute__((noinline, no_sanitize("thread"))) T atomic_update(T* address, Change change) {
  check_atomic(address, sizeof(T));
  const T old = *address;
  *address = change(old);
  return old;
}

template <typename T>
T atomicAdd(T* address, Operand<T> value) {
  return atomic_update(address, [=](T old) { return old + value; });
}

template <typename T>
T atomicOr(T* address, Operand<T> value) {
  return atomic_update(address, [=](T old) { return old | value; });
}

}  // namespace tandem::emulator::intrinsics

using namespace tandem::emulator::intrinsics;
