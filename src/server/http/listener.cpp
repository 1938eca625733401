#include "server/http/listener.hpp"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <utility>

#include "core/error.hpp"

namespace tandem::server {
namespace {

/// -1, with errno set, on failure.
int listening_socket(const addrinfo& address) {
  const int socket = ::socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (socket < 0) return -1;
  const int on = 1;  // to get past an earlier server's closed connections
  setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(socket, address.ai_addr, address.ai_addrlen) == 0 && listen(socket, SOMAXCONN) == 0) {
    return socket;
  }
  const int cause = errno;
  close(socket);
  errno = cause;
  return -1;
}

}  // namespace

Listener::Listener(const std::string& host, int port) {
  if (port < 0 || port > 65535) refuse("--port is {}; give a number from 0 to 65535", port);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    refuse("--host is \"{}\": {}; give one of this machine's addresses, or 0.0.0.0 for all", host,
           gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, freeaddrinfo);
  // Of a name with both kinds of address, such as localhost, every client can reach the IPv4 one.
  const addrinfo* chosen = found;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = found;

  socket_ = listening_socket(*chosen);
  if (socket_ < 0) {
    const int cause = errno;
    refuse("cannot listen on {} port {}: {}; {}", host, port, errno_text(cause),
           cause == EADDRINUSE ? "stop the program that holds it, or give another --port"
           : cause == EACCES   ? "give a --port above 1023"
                               : "give a --host that rank 0's machine has, or 0.0.0.0 for all");
  }

  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  getsockname(socket_, address, &size);
  char name[NI_MAXHOST] = "";
  char service[NI_MAXSERV] = "";
  getnameinfo(address, size, name, sizeof name, service, sizeof service,
              NI_NUMERICHOST | NI_NUMERICSERV);
  ipv6_ = chosen->ai_family == AF_INET6;
  loopback_ = std::string_view(name).starts_with("127.") || std::string_view(name) == "::1";
  url_ = fmt::format("http://{}{}{}:{}", ipv6_ ? "[" : "", name, ipv6_ ? "]" : "", service);
}

Listener::~Listener() {
  if (socket_ >= 0) close(socket_);
}

int Listener::release() { return std::exchange(socket_, -1); }

}  // namespace tandem::server
