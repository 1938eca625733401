#include "comm/nccl/nccl_api.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "backend/cuda/shared_library.hpp"
#include "core/error.hpp"

namespace tandem {
namespace {

/// Drops what `call` prints on stdout. Other threads' stdio waits meanwhile, and so loses nothing.
ncclResult_t muted(const auto& call) {
  flockfile(stdout);
  std::fflush(stdout);
  const int kept = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3);
  const int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
  if (kept >= 0) dup2(nowhere, STDOUT_FILENO);
  const ncclResult_t result = call();
  std::fflush(stdout);
  dup2(kept, STDOUT_FILENO);
  close(kept);
  close(nowhere);
  funlockfile(stdout);
  return result;
}

}  // namespace

NcclApi NcclApi::load() {
  const SharedLibrary library({"libnccl.so.2", "/usr/local/cuda/lib64/libnccl.so.2"},
                              "install NCCL 2.13 or later, or add its folder to LD_LIBRARY_PATH");
  return {
      .get_version = library.get<decltype(ncclGetVersion)>("ncclGetVersion"),
      .get_unique_id = library.get<decltype(ncclGetUniqueId)>("ncclGetUniqueId"),
      .init_rank = library.get<decltype(ncclCommInitRank)>("ncclCommInitRank"),
      .group_start = library.get<decltype(ncclGroupStart)>("ncclGroupStart"),
      .group_end = library.get<decltype(ncclGroupEnd)>("ncclGroupEnd"),
      .destroy = library.get<decltype(ncclCommDestroy)>("ncclCommDestroy"),
      .abort = library.get<decltype(ncclCommAbort)>("ncclCommAbort"),
      .get_async_error = library.get<decltype(ncclCommGetAsyncError)>("ncclCommGetAsyncError"),
      .get_error_string = library.get<decltype(ncclGetErrorString)>("ncclGetErrorString"),
      .get_last_error = library.get<decltype(ncclGetLastError)>("ncclGetLastError"),
      .all_reduce = library.get<decltype(ncclAllReduce)>("ncclAllReduce"),
      .all_gather = library.get<decltype(ncclAllGather)>("ncclAllGather"),
      .reduce_scatter = library.get<decltype(ncclReduceScatter)>("ncclReduceScatter"),
      .reduce = library.get<decltype(ncclReduce)>("ncclReduce"),
      .broadcast = library.get<decltype(ncclBroadcast)>("ncclBroadcast"),
      .send = library.get<decltype(ncclSend)>("ncclSend"),
      .receive = library.get<decltype(ncclRecv)>("ncclRecv"),
  };
}

std::string NcclApi::version() const {
  int code = 0;
  check(get_version(&code), "give its version");
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

bool NcclApi::is_before_2_22() const {
  int code = 0;
  check(get_version(&code), "give its version");
  return code < NCCL_VERSION(2, 22, 0);
}

ncclComm_t NcclApi::connect(const ncclUniqueId& id, int rank, int size) const {
  constexpr std::string_view kAction = "connect the ranks";
  ncclComm_t comm = nullptr;
  const auto init = [&] { return init_rank(&comm, size, id, rank); };
  if (!is_before_2_22()) {
    check(init(), kAction);
    return comm;
  }
  // In a group the call that prints returns at once, and the wait for the others comes at its end.
  check(group_start(), kAction);
  const ncclResult_t begun = muted(init);
  const ncclResult_t ended = group_end();
  check(begun != ncclSuccess ? begun : ended, kAction);
  return comm;
}

void NcclApi::check(ncclResult_t result, std::string_view action) const {
  if (result == ncclSuccess) return;
  // The code gives only a category. The last logged warning has the address or the device.
  const char* logged = get_last_error(nullptr);
  const std::string_view detail = logged != nullptr ? logged : "";
  constexpr std::string_view kHiddenGpus =
      "this rank cannot see its neighbours' GPUs, as under srun --gpus-per-task where Slurm "
      "confines devices; use --gpus-per-node in its place, or add --gpu-bind=none";
  const bool hidden = detail.find("invalid device ordinal") != std::string_view::npos;
  fail(result == ncclRemoteError ? ErrorKind::kRank : ErrorKind::kDevice,
       "NCCL could not {}: {}{}; {}", action, get_error_string(result),
       detail.empty() ? "" : fmt::format(" ({})", detail), hidden ? kHiddenGpus : remedy);
}

}  // namespace tandem
