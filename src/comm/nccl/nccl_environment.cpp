#include "comm/nccl/nccl_environment.hpp"

#include <fmt/format.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "comm/nccl/nccl_network.hpp"

namespace tandem {
namespace {

constexpr int kKeep = 0;
constexpr int kReplace = 1;

/// NCCL opens its log for writing, which would empty a regular file and fails on a socket.
bool stderr_can_be_reopened() {
  struct stat status = {};
  return fstat(STDERR_FILENO, &status) == 0 &&
         (S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode));
}

}  // namespace

void set_nccl_defaults() {
  // At this level, which NVIDIA's containers set, NCCL ignores the file and writes to stdout.
  const char* level = std::getenv("NCCL_DEBUG");
  if (level != nullptr && strcasecmp(level, "VERSION") == 0) unsetenv("NCCL_DEBUG");
  capture_nccl_log();
  setenv("NCCL_DEBUG_FILE", stderr_can_be_reopened() ? "/dev/stderr" : "nccl.%h.%p.log", kKeep);
  // Otherwise the first collective of each kind connects, blocking the host in mid-step.
  setenv("NCCL_RUNTIME_CONNECT", "0", kKeep);
}

void pose_as_separate_host(std::string_view host, int rank) {
  setenv("NCCL_HOSTID", fmt::format("{}-rank{}", host, rank).c_str(), kReplace);
  setenv("NCCL_NET", "Socket", kReplace);
  setenv("NCCL_P2P_DISABLE", "1", kReplace);
  setenv("NCCL_SHM_DISABLE", "1", kReplace);
}

}  // namespace tandem
