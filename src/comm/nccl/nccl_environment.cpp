#include "comm/nccl/nccl_environment.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include <sys/mman.h>
#include <filesystem>
#include <fstream>
#include <iterator>
#include "comm/nccl_settings.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

/// NCCL opens its log for writing, which would empty a regular file and fails on a socket.
bool stderr_can_be_reopened() {
  struct stat status = {};
  return fstat(STDERR_FILENO, &status) == 0 &&
         (S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode));
}

namespace fs = std::filesystem;

/// One for the process, as NCCL opens its log once.
const std::string& log_path() {
  static const std::string kPath = [] {
    const int descriptor = memfd_create("nccl-log", MFD_CLOEXEC);
    return descriptor < 0 ? "" : fmt::format("/proc/self/fd/{}", descriptor);
  }();
  return kPath;
}

std::string_view line_after(std::string_view log, std::string_view words) {
  const size_t at = log.find(words);
  if (at == std::string_view::npos) return {};
  log.remove_prefix(at + words.size());
  return log.substr(0, log.find('\n'));
}

}  // namespace

void set_nccl_defaults(const NcclApi& api) {
  // At VERSION, which NVIDIA's containers set, NCCL ignores the file and writes to stdout. WARN
  // prints that line too.
  const std::optional<std::string> level = nccl_setting("NCCL_DEBUG");
  const bool only_version = level && lower_case(*level) == "version";
  if (only_version) setenv("NCCL_DEBUG", "WARN", 1);
  if ((!level || only_version) && !nccl_setting("NCCL_DEBUG_FILE") &&
      !nccl_setting("NCCL_DEBUG_SUBSYS")) {
    capture_nccl_log();
  }
  set_nccl_default("NCCL_DEBUG_FILE", stderr_can_be_reopened() ? "/dev/stderr" : "nccl.%h.%p.log");
  // Otherwise the first collective of each kind connects, blocking the host in mid-step.
  set_nccl_default("NCCL_RUNTIME_CONNECT", "0");
  // See NVIDIA/nccl#1234.
  if (api.is_before_2_22()) set_nccl_default("NCCL_CUMEM_ENABLE", "0");
}

void pose_as_separate_host(std::string_view host, int rank) {
  // An id that the site has set is the whole host's, so it is extended.
  const std::string id = nccl_setting("NCCL_HOSTID").value_or(std::string(host));
  const std::string ending = fmt::format("-rank{}", rank);
  setenv("NCCL_HOSTID", (id.ends_with(ending) ? id : id + ending).c_str(), 1);
  set_nccl_default("NCCL_NET", "Socket");
  set_nccl_default("NCCL_P2P_DISABLE", "1");
  set_nccl_default("NCCL_SHM_DISABLE", "1");
}

void capture_nccl_log() {
  if (log_path().empty()) return;
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_SUBSYS", "INIT,NET", 1);  // neither logs in a collective
  setenv("NCCL_DEBUG_FILE", log_path().c_str(), 1);
}

std::string captured_nccl_log() {
  std::ifstream log(log_path());
  return {std::istreambuf_iterator<char>(log), {}};
}

bool has_active_infiniband() {
  std::error_code absent;
  for (const auto& device : fs::directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : fs::directory_iterator(device.path() / "ports", absent)) {
      std::string state;
      std::getline(std::ifstream(port.path() / "state"), state);
      if (state.ends_with(": ACTIVE")) return true;
    }
  }
  return false;
}

void report_nccl_network(std::string_view log, bool infiniband, bool leads,
                         const Reporter& reporter) {
  const std::string_view network = line_after(log, "NCCL INFO Using network ");
  if (network.empty()) {
    if (leads) {
      reporter.log(
          LogLevel::kInfo,
          "NCCL's network is not known here; NCCL_DEBUG=INFO shows it as \"Using network\"");
    }
    return;
  }
  const std::string_view devices = line_after(log, fmt::format("NET/{} : Using ", network));
  const std::string text = fmt::format("NCCL uses {} between hosts{}", network,
                                       devices.empty() ? "" : fmt::format(" ({})", devices));
  if (network == "Socket" && infiniband) {
    reporter.log(LogLevel::kWarning,
                 "{}, although this host has InfiniBand, which is many times faster; install "
                 "libibverbs, give a container /dev/infiniband, and unset NCCL_IB_DISABLE",
                 text);
  } else {
    reporter.log(leads ? LogLevel::kInfo : LogLevel::kDebug, "{}", text);
  }
}

}  // namespace tandem
