#pragma once

#include <string>

namespace tandem::server {

/// A TCP port that is listened on.
class Listener {
 public:
  /// Port 0 takes a free one. Refuses a host or port that cannot be had.
  Listener(const std::string& host, int port);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  const std::string& url() const { return url_; }
  bool is_loopback() const { return loopback_; }
  bool is_ipv6() const { return ipv6_; }

  /// Hands the socket over to the caller.
  int release();

 private:
  int socket_ = -1;
  std::string url_;
  bool loopback_ = false;
  bool ipv6_ = false;
};

}  // namespace tandem::server
