// Preloaded into the mpirun of a job on one host. mpirun listens for its daemons on every
// interface even then, and has no setting for the address.

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] int bind(int socket, const sockaddr* address,
                                                   socklen_t size) noexcept {
  sockaddr_in four{};
  sockaddr_in6 six{};
  const void* used = address;
  if (address->sa_family == AF_INET && size == sizeof four) {
    used = std::memcpy(&four, address, size);
    if (four.sin_addr.s_addr == INADDR_ANY) four.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  } else if (address->sa_family == AF_INET6 && size == sizeof six) {
    used = std::memcpy(&six, address, size);
    if (IN6_IS_ADDR_UNSPECIFIED(&six.sin6_addr)) six.sin6_addr = in6addr_loopback;
  }
  return static_cast<int>(syscall(SYS_bind, socket, used, size));
}
