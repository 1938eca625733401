#include "comm/nccl/nccl_api.hpp"

#include "backend/cuda/shared_library.hpp"
#include "base/error.hpp"

namespace tandem {

NcclApi NcclApi::load() {
  const SharedLibrary library({"libnccl.so.2", "/usr/local/cuda/lib64/libnccl.so.2"},
                              "install NCCL 2.13 or later, or add its folder to LD_LIBRARY_PATH");
  return {
      .get_version = library.get<decltype(ncclGetVersion)>("ncclGetVersion"),
      .get_unique_id = library.get<decltype(ncclGetUniqueId)>("ncclGetUniqueId"),
      .init_rank = library.get<decltype(ncclCommInitRank)>("ncclCommInitRank"),
      .destroy = library.get<decltype(ncclCommDestroy)>("ncclCommDestroy"),
      .abort = library.get<decltype(ncclCommAbort)>("ncclCommAbort"),
      .get_async_error = library.get<decltype(ncclCommGetAsyncError)>("ncclCommGetAsyncError"),
      .get_error_string = library.get<decltype(ncclGetErrorString)>("ncclGetErrorString"),
      .get_last_error = library.get<decltype(ncclGetLastError)>("ncclGetLastError"),
      .all_reduce = library.get<decltype(ncclAllReduce)>("ncclAllReduce"),
      .all_gather = library.get<decltype(ncclAllGather)>("ncclAllGather"),
      .send = library.get<decltype(ncclSend)>("ncclSend"),
      .receive = library.get<decltype(ncclRecv)>("ncclRecv"),
  };
}

std::string NcclApi::version() const {
  int code = 0;
  check(get_version(&code), "give its version");
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

void NcclApi::check(ncclResult_t result, std::string_view action) const {
  if (result == ncclSuccess) return;
  // The code gives only a category. The last logged warning has the address or the device.
  const char* logged = get_last_error(nullptr);
  const std::string_view detail = logged != nullptr ? logged : "";
  fail(result == ncclRemoteError ? ErrorKind::kRank : ErrorKind::kDevice,
       "NCCL could not {}: {}{}; check that the hosts reach each other on the interface in "
       "NCCL_SOCKET_IFNAME, and rerun with NCCL_DEBUG=INFO",
       action, get_error_string(result), detail.empty() ? "" : fmt::format(" ({})", detail));
}

}  // namespace tandem
