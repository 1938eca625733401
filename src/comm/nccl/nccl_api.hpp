#pragma once

#include <nccl.h>

#include <string>
#include <string_view>

namespace tandem {

/// The functions that Tandem takes from NCCL. Loading them needs no GPU.
struct NcclApi {
  static NcclApi load();

  /// Throws an error that names `action`, such as "connect the ranks", unless `result` is success.
  void check(ncclResult_t result, std::string_view action) const;

  /// Such as "2.18.5".
  std::string version() const;
  /// Up to 2.21, NCCL prints its version on stdout, and each collective in a graph may take 2 MiB.
  bool is_before_2_22() const;

  /// ncclCommInitRank, with nothing printed on stdout.
  ncclComm_t connect(const ncclUniqueId& id, int rank, int size) const;

  decltype(&ncclGetVersion) get_version;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRank) init_rank;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  decltype(&ncclCommDestroy) destroy;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclCommGetAsyncError) get_async_error;
  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclReduceScatter) reduce_scatter;
  decltype(&ncclReduce) reduce;
  decltype(&ncclBroadcast) broadcast;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;

  std::string remedy = "rerun with NCCL_DEBUG=INFO";  // ends the message of `check`
};

}  // namespace tandem
