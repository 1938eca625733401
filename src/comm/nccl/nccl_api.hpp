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

  decltype(&ncclGetVersion) get_version;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRank) init_rank;
  decltype(&ncclCommDestroy) destroy;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclCommGetAsyncError) get_async_error;
  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;
};

}  // namespace tandem
