#pragma once

#include <functional>
#include <span>

#include "comm/nccl/nccl_api.hpp"
#include "core/int8_wire.hpp"
#include "core/tensor_view.hpp"

namespace tandem {

/// The ways in which GPUs add up a dense 16-bit view. Each enqueues on `stream`, and gives every
/// member the same bits.
struct Exchange {
  /// NCCL's own all-reduce, in place.
  void all_reduce(TensorView partial) const;
  /// The way that suits the group and the size. `scratch` is device memory: see exchange_bytes.
  Addends reduce(TensorView partial, bool int8, std::byte* scratch) const;
  // As in Communicator.
  void reduce_scatter(TensorView partial, std::span<const Range> shares, bool int8,
                      std::byte* scratch) const;
  void all_gather_rows(TensorView rows, std::span<const Range> shares, bool int8,
                       std::byte* scratch) const;

  const NcclApi& api;
  ncclComm_t comm;
  cudaStream_t stream;
  int self;
  int members;

 private:
  void all_gather(const void* mine, void* all, size_t bytes) const;
  void all_gather_parts(std::byte* data, size_t row_bytes, std::span<const Range> shares) const;
  void scatter_int8(TensorView partial, const std::function<Range(int)>& groups_of, Int8Group* own,
                    Int8Group* received) const;
  void swap_int8(TensorView partial, std::byte* scratch) const;
  void ring_int8(TensorView partial, std::byte* scratch) const;
};

}  // namespace tandem
