#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tandem {

/// An interface that is up and has an IPv4 address.
struct Interface {
  std::string name;
  uint32_t address = 0;  // in host byte order
  bool loopback = false;
  bool host_only = false;  // no carrier, or a bridge that leads to no network card
  bool fast = false;       // a network card of 10 Gbit/s or more
};

/// What the user has set, in the syntax of each variable.
struct InterfaceWishes {
  std::optional<std::string> mpi_include;
  std::optional<std::string> mpi_exclude;
  std::optional<std::string> nccl;
};

/// The interfaces that ranks should talk over: the user's choice for either library, else the
/// uplinks. Those that serve containers and virtual machines repeat their addresses on every host.
std::vector<std::string> choose_interfaces(const std::vector<Interface>& interfaces,
                                           const InterfaceWishes& wishes);

/// Points MPI and NCCL at those, or on one host at shared memory and loopback, except where the
/// user has chosen. Precedes MPI_Init. Returns the names.
std::string pin_network_interfaces();

}  // namespace tandem
