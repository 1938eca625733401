#include "comm/nccl/exchange.hpp"

#include <algorithm>

#include "backend/cuda/cuda_error.hpp"
#include "comm/communicator.hpp"
#include "kernels/cuda/wire.hpp"

namespace tandem {
namespace {

constexpr std::string_view kReduce = "start an all-reduce";
constexpr std::string_view kConvert = "convert an all-reduce's terms";

int64_t groups_in(TensorView view) { return view.rows * Int8Group::in_row(view.cols); }

}  // namespace

void Exchange::all_reduce(TensorView partial) const {
  const ncclDataType_t type = partial.type == DType::kFloat32    ? ncclFloat32
                              : partial.type == DType::kBFloat16 ? ncclBfloat16
                                                                 : ncclFloat16;
  api.check(api.all_reduce(partial.data, partial.data, partial.rows * partial.cols, type, ncclSum,
                           comm, stream),
            kReduce);
}

void Exchange::all_gather(const void* mine, void* all, size_t bytes) const {
  api.check(api.all_gather(mine, all, bytes, ncclInt8, comm, stream), kReduce);
}

Addends Exchange::reduce(TensorView partial, bool int8, std::byte* scratch) const {
  if (members == 2 && !int8) {
    // One hop, where a reduce-scatter and an all-gather take two for the same bytes.
    const TensorView both =
        TensorView::dense(scratch, partial.type, 2 * partial.rows, partial.cols);
    all_gather(partial.data, both.data, partial.rows * partial.row_bytes());
    return {both.first_rows(partial.rows), both.slice_rows({partial.rows, both.rows})};
  }
  if (members == 2) {
    swap_int8(partial, scratch);
  } else if (int8 && rings_in_int8(members, 1.0 * partial.rows * partial.cols)) {
    ring_int8(partial, scratch);
  } else {
    all_reduce(partial);
  }
  return partial;
}

void Exchange::swap_int8(TensorView partial, std::byte* scratch) const {
  const int64_t count = groups_in(partial);
  auto* terms = reinterpret_cast<Int8Group*>(scratch);
  Int8Group* own = terms + self * count;
  cuda::check(cuda::pack_int8(stream, partial, {0, count}, nullptr, own), kConvert);
  all_gather(own, terms, count * sizeof(Int8Group));
  cuda::check(cuda::unpack_int8(stream, terms, terms + count, partial), kConvert);
}

/// A reduce-scatter around the ring, and an all-gather of the sums. Members on one host are
/// neighbours, so a host's link carries one member's traffic however many it has.
void Exchange::ring_int8(TensorView partial, std::byte* scratch) const {
  const int64_t count = groups_in(partial);
  const int64_t chunk = ceil_div(count, members);
  const size_t bytes = chunk * sizeof(Int8Group);
  auto* sums = reinterpret_cast<Int8Group*>(scratch);  // [members, chunk]
  Int8Group* own = sums + self * chunk;
  Int8Group* received = sums + members * chunk;
  for (int hop = 0; hop < members; ++hop) {
    if (hop > 0) {
      api.check(api.group_start(), kReduce);
      const ncclResult_t results[] = {
          api.send(own, bytes, ncclInt8, (self + 1) % members, comm, stream),
          api.receive(received, bytes, ncclInt8, (self + members - 1) % members, comm, stream),
          api.group_end()};
      for (const ncclResult_t result : results) api.check(result, kReduce);
    }
    const int64_t first = (self + members - 1 - hop) % members * chunk;
    cuda::check(cuda::pack_int8(stream, partial, {first, std::min(first + chunk, count)},
                                hop > 0 ? received : nullptr, own),
                kConvert);
  }
  all_gather(own, sums, bytes);
  cuda::check(cuda::unpack_int8(stream, sums, nullptr, partial), kConvert);
}

}  // namespace tandem
