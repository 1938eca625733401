#include "comm/nccl_settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>
#include <vector>

#include <set>
#include "util/files.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

std::vector<std::string> nccl_conf_files() {
  constexpr const char* kSystemFile = "/etc/nccl.conf";
  if (const auto chosen = environment("NCCL_CONF_FILE")) return {*chosen, kSystemFile};
  // Releases of NCCL differ in which home they take.
  std::vector<std::string> files;
  if (const auto home = environment("HOME")) files.push_back(*home + "/.nccl.conf");
  if (const passwd* user = getpwuid(getuid())) {
    files.push_back(std::string(user->pw_dir) + "/.nccl.conf");
  }
  files.emplace_back(kSystemFile);
  return files;
}

}  // namespace

std::optional<std::string> nccl_setting(const char* name) {
  if (auto value = environment(name)) return value;
  for (const std::string& path : nccl_conf_files()) {
    if (access(path.c_str(), R_OK) != 0 || std::filesystem::is_directory(path)) continue;
    std::istringstream file(read_text_file(path));
    for (std::string line; std::getline(file, line);) {
      const std::string_view text = line;
      const size_t equals = text.find('=');
      if (equals == std::string_view::npos || trimmed(text.substr(0, equals)) != name) continue;
      const std::string_view value = trimmed(text.substr(equals + 1));
      if (!value.empty()) return std::string(value);
    }
  }
  return std::nullopt;
}

void set_nccl_default(const char* name, const std::string& value) {
  // The site's value is exported too, as NCCL before 2.23 does not read NCCL_CONF_FILE.
  setenv(name, nccl_setting(name).value_or(value).c_str(), 1);
}

std::string nccl_remedy(const std::vector<std::string>& hosts) {
  const size_t distinct = std::set(hosts.begin(), hosts.end()).size();
  std::string remedy;
  if (distinct > 1) {
    remedy += "between hosts, check the firewall and the interface in NCCL_SOCKET_IFNAME; ";
  }
  if (distinct < hosts.size()) {
    remedy +=
        "within a host, PCIe ACS or an IOMMU may block the GPUs' peer-to-peer copies (try "
        "NCCL_P2P_DISABLE=1), or /dev/shm may be too small (give a container --shm-size 1g); ";
  }
  return remedy + "rerun with NCCL_DEBUG=INFO for the details";
}

}  // namespace tandem
