#include "launcher/mpi/interfaces.hpp"

#include <arpa/inet.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "comm/nccl_settings.hpp"
#include "launcher/mpi/launch_context.hpp"
#include "util/process.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMpiInclude = "OMPI_MCA_btl_tcp_if_include";
constexpr const char* kMpiExclude = "OMPI_MCA_btl_tcp_if_exclude";
constexpr const char* kNccl = "NCCL_SOCKET_IFNAME";

bool any_in_list(const std::string& list, const auto& matches) {
  return std::ranges::any_of(entries_of(list, ','), matches);
}

/// Open MPI takes names and subnets.
bool in_mpi_list(const Interface& interface, const std::string& list) {
  return any_in_list(list, [&](const std::string& entry) {
    const size_t slash = entry.find('/');
    in_addr subnet{};
    if (slash == std::string::npos ||
        inet_pton(AF_INET, entry.substr(0, slash).c_str(), &subnet) != 1) {
      return entry == interface.name;
    }
    const long host_bits = 32 - std::clamp(std::strtol(&entry[slash + 1], nullptr, 10), 0L, 32L);
    return uint64_t{ntohl(subnet.s_addr) ^ interface.address} >> host_bits == 0;
  });
}

/// NCCL takes prefixes, or after "=" whole names.
bool in_nccl_list(const Interface& interface, const std::string& list) {
  const bool whole = list.starts_with('=');
  return any_in_list(list.substr(whole ? 1 : 0), [&](const std::string& entry) {
    return whole ? interface.name == entry : interface.name.starts_with(entry);
  });
}

bool serves_guests(const Interface& interface) {
  // Docker calls a network's bridge br-ID; br-ex and br-lan are uplinks.
  const bool dockers = interface.name.starts_with("br-") && interface.name.size() > 6 &&
                       interface.name.find_first_not_of("0123456789abcdef", 3) == std::string::npos;
  return dockers || in_nccl_list(interface,
                                 "docker,virbr,vboxnet,vmnet,lxcbr,lxdbr,incusbr,podman,cni,"
                                 "flannel,cali,cilium,kube-,nodelocaldns,dummy");
}

/// 0 for an uplink. A link-local address is that of a BMC's USB port, unless the card is a fast
/// one, cabled straight to another host.
int unlikeliness(const Interface& interface) {
  const bool link_local = interface.address >> 16 == 0xA9FE && !interface.fast;
  if (link_local || in_nccl_list(interface, "tailscale,wg,tun,zt,nebula,ppp")) return 2;
  return interface.host_only ? 1 : 0;
}

bool leads_to_card(const fs::path& device) {
  std::error_code unreadable;
  if (fs::exists(device / "device", unreadable)) return true;
  return std::ranges::any_of(fs::directory_iterator(device, unreadable), [](const auto& entry) {
    return entry.path().filename().string().starts_with("lower_") && leads_to_card(entry.path());
  });
}

std::vector<Interface> list_interfaces() {
  std::vector<Interface> interfaces;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & IFF_UP) == 0) continue;
    const fs::path device = fs::path("/sys/class/net") / entry->ifa_name;
    std::error_code unreadable;
    const bool inner_bridge = fs::exists(device / "bridge", unreadable) && !leads_to_card(device);
    interfaces.push_back(
        {.name = entry->ifa_name,
         .address = ntohl(reinterpret_cast<sockaddr_in*>(entry->ifa_addr)->sin_addr.s_addr),
         .loopback = (entry->ifa_flags & IFF_LOOPBACK) != 0,
         .host_only = inner_bridge || (entry->ifa_flags & IFF_RUNNING) == 0,
         .fast = leads_to_card(device) &&
                 std::strtol(word_after(device / "speed").c_str(), nullptr, 10) >= 10000});
  }
  freeifaddrs(first);
  return interfaces;
}

/// An Open MPI setting from the environment, or from the user's or the system's parameter file.
std::optional<std::string> mpi_setting(const std::string& variable) {
  if (auto value = environment(variable.c_str())) return value;
  const std::string name = variable.substr(std::string_view("OMPI_MCA_").size());
  for (const std::string& path :
       {environment("HOME").value_or("") + "/.openmpi/mca-params.conf",
        environment("OPAL_PREFIX").value_or("/usr/local") + "/etc/openmpi-mca-params.conf",
        std::string("/etc/openmpi/openmpi-mca-params.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      std::erase_if(line, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '"'; });
      if (line.starts_with(name + "=")) return line.substr(name.size() + 1);
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> choose_interfaces(const std::vector<Interface>& interfaces,
                                           const InterfaceWishes& wishes) {
  std::vector<std::string> names;
  const auto found = [&](const auto& wanted) {
    for (const Interface& one : interfaces) {
      if (wanted(one) && std::ranges::count(names, one.name) == 0) names.push_back(one.name);
    }
    return !names.empty();
  };
  const bool nccl_excludes = wishes.nccl && wishes.nccl->starts_with('^');
  const auto allowed = [&](const Interface& one) {
    return !one.loopback && !(wishes.mpi_exclude && in_mpi_list(one, *wishes.mpi_exclude)) &&
           !(nccl_excludes && in_nccl_list(one, wishes.nccl->substr(1)));
  };
  if (wishes.mpi_include) {
    found([&](const Interface& one) { return in_mpi_list(one, *wishes.mpi_include); });
  } else if (!wishes.nccl || nccl_excludes ||
             !found([&](const Interface& one) { return in_nccl_list(one, *wishes.nccl); })) {
    for (int level = 0; level <= 2 && names.empty(); ++level) {
      found([&](const Interface& one) {
        return allowed(one) && !serves_guests(one) && unlikeliness(one) == level;
      });
    }
  }
  return names;
}

std::string pin_network_interfaces() {
  // Open MPI's TCP listens on every interface, whichever it is told to use.
  if (on_one_host() && mpi_setting("OMPI_MCA_btl").value_or("^").starts_with('^')) {
    setenv("OMPI_MCA_btl", environment("PRTE_LAUNCHED") ? "self,sm" : "self,vader", 1);
    setenv("OMPI_MCA_pml", "ob1", 0);
    set_nccl_default(kNccl, "=lo");
    return "lo";
  }
  const InterfaceWishes wishes{mpi_setting(kMpiInclude), mpi_setting(kMpiExclude),
                               nccl_setting(kNccl)};
  std::string names =
      fmt::format("{}", fmt::join(choose_interfaces(list_interfaces(), wishes), ","));
  if (names.empty()) return names;
  // Open MPI refuses to have both of its lists set.
  if (!wishes.mpi_include && !wishes.mpi_exclude) setenv(kMpiInclude, names.c_str(), 1);
  set_nccl_default(kNccl, "=" + names);
  return names;
}

}  // namespace tandem
