#pragma once

#include <string>

namespace tandem::server {

/// A TCP port, claimed before the model loads. Connections are refused until `listen`.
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

  /// Starts listening, and hands the socket over to the caller.
  int listen();

 private:
  int socket_ = -1;
  std::string url_;
  bool loopback_ = false;
  bool ipv6_ = false;
};

}  // namespace tandem::server
