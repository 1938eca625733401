#include "comm/nccl/nccl_network.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

namespace tandem {
namespace {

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

void capture_nccl_log() {
  if (std::getenv("NCCL_DEBUG") != nullptr || std::getenv("NCCL_DEBUG_FILE") != nullptr ||
      log_path().empty()) {
    return;
  }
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
