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

ncclDataType_t nccl_type_of(TensorView view) {
  return view.type == DType::kFloat32    ? ncclFloat32
         : view.type == DType::kBFloat16 ? ncclBfloat16
                                         : ncclFloat16;
}

Range all_of(std::span<const Range> shares) { return {shares.front().begin, shares.back().end}; }

bool are_equal(std::span<const Range> shares) {
  return std::ranges::all_of(shares, [&](Range rows) { return rows.size() == shares[0].size(); });
}

bool suits_int8(TensorView view, std::span<const Range> shares) {
  return rings_in_int8(static_cast<int>(shares.size()), 1.0 * all_of(shares).size() * view.cols);
}

/// Makes call(0) to call(count - 1) in one group, which ends even if one fails.
void in_group(const NcclApi& api, int count, const auto& call) {
  api.check(api.group_start(), kReduce);
  ncclResult_t result = ncclSuccess;
  for (int i = 0; i < count && result == ncclSuccess; ++i) result = call(i);
  const ncclResult_t ended = api.group_end();
  api.check(result != ncclSuccess ? result : ended, kReduce);
}

}  // namespace

void Exchange::all_reduce(TensorView partial) const {
  api.check(api.all_reduce(partial.data, partial.data, partial.rows * partial.cols,
                           nccl_type_of(partial), ncclSum, comm, stream),
            kReduce);
}

// NCCL scatters and gathers only equal parts. Others take a reduce or a broadcast each.

void Exchange::reduce_scatter(TensorView partial, std::span<const Range> shares, bool int8,
                              std::byte* scratch) const {
  if (all_of(shares).empty()) return;
  const ncclDataType_t type = nccl_type_of(partial);
  const TensorView own = partial.slice_rows(shares[self]);
  if (int8 && suits_int8(partial, shares)) {
    auto* sums = reinterpret_cast<Int8Group*>(scratch);
    const auto groups_of = [&](int member) {
      return shares[member].scaled(Int8Group::in_row(partial.cols));
    };
    scatter_int8(partial, groups_of, sums, sums + groups_in(partial));
    if (!own.empty()) cuda::check(cuda::unpack_int8(stream, sums, nullptr, own), kConvert);
  } else if (are_equal(shares)) {
    api.check(api.reduce_scatter(partial.row(shares[0].begin), own.data, own.rows * own.cols, type,
                                 ncclSum, comm, stream),
              kReduce);
  } else {
    in_group(api, members, [&](int root) {
      const TensorView part = partial.slice_rows(shares[root]);
      if (part.empty()) return ncclSuccess;
      return api.reduce(part.data, part.data, part.rows * part.cols, type, ncclSum, root, comm,
                        stream);
    });
  }
}

void Exchange::all_gather_rows(TensorView rows, std::span<const Range> shares, bool int8,
                               std::byte* scratch) const {
  if (all_of(shares).empty()) return;
  if (!int8 || !suits_int8(rows, shares))
    return all_gather_parts(rows.row(0), rows.row_bytes(), shares);
  const int64_t in_row = Int8Group::in_row(rows.cols);
  auto* groups = reinterpret_cast<Int8Group*>(scratch);
  const Range own = shares[self].scaled(in_row);
  cuda::check(cuda::pack_int8(stream, rows, own, nullptr, groups + own.begin), kConvert);
  all_gather_parts(scratch, in_row * sizeof(Int8Group), shares);
  const Range all = all_of(shares);
  cuda::check(cuda::unpack_int8(stream, groups + all.begin * in_row, nullptr, rows.slice_rows(all)),
              kConvert);
}

void Exchange::all_gather_parts(std::byte* data, size_t row_bytes,
                                std::span<const Range> shares) const {
  const auto part_of = [&](int member) { return data + shares[member].begin * row_bytes; };
  if (are_equal(shares)) return all_gather(part_of(self), part_of(0), shares[0].size() * row_bytes);
  in_group(api, members, [&](int root) {
    if (shares[root].empty()) return ncclSuccess;
    return api.broadcast(part_of(root), part_of(root), shares[root].size() * row_bytes, ncclInt8,
                         root, comm, stream);
  });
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

/// A reduce-scatter around the ring, which leaves this member's sums in `own`. Members on one host
/// are neighbours, so a host's link carries one member's traffic however many it has.
void Exchange::scatter_int8(TensorView partial, const std::function<Range(int)>& groups_of,
                            Int8Group* own, Int8Group* received) const {
  const auto groups_in_hop = [&](int hop) {
    return groups_of((self + members - 1 - hop) % members);
  };
  for (int hop = 0; hop < members; ++hop) {
    if (hop > 0) {
      in_group(api, 2, [&](int receives) {
        const int64_t count = groups_in_hop(hop - 1 + receives).size();
        if (count <= 0) return ncclSuccess;
        const size_t bytes = count * sizeof(Int8Group);
        return receives == 1 ? api.receive(received, bytes, ncclInt8,
                                           (self + members - 1) % members, comm, stream)
                             : api.send(own, bytes, ncclInt8, (self + 1) % members, comm, stream);
      });
    }
    cuda::check(
        cuda::pack_int8(stream, partial, groups_in_hop(hop), hop > 0 ? received : nullptr, own),
        kConvert);
  }
}

void Exchange::ring_int8(TensorView partial, std::byte* scratch) const {
  const int64_t count = groups_in(partial);
  const int64_t chunk = ceil_div(count, members);
  auto* sums = reinterpret_cast<Int8Group*>(scratch);  // [members, chunk]
  const auto groups_of = [&](int member) {
    return Range{member * chunk, std::min((member + 1) * chunk, count)};
  };
  scatter_int8(partial, groups_of, sums + self * chunk, sums + members * chunk);
  all_gather(sums + self * chunk, sums, chunk * sizeof(Int8Group));
  cuda::check(cuda::unpack_int8(stream, sums, nullptr, partial), kConvert);
}

}  // namespace tandem
