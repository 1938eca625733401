#pragma once

#include <cstddef>
#include <memory>

#include "core/reporter.hpp"
#include "server/http/listener.hpp"
#include "server/http/routes.hpp"
#include "util/poll.hpp"

namespace tandem::server {

struct ServerOptions {
  AccessOptions access;
  size_t max_header_bytes = size_t{32} << 10;
  size_t max_body_bytes = size_t{16} << 20;
  size_t max_connections = 8192;
  /// For a request's headers, for its body, for taking more of a response, and between requests.
  Seconds client_timeout{30};
  /// Between status lines. Zero for none.
  Seconds log_interval{10};
};

/// Serves an Api over HTTP/1.1. One thread runs every connection; a few more parse and tokenise.
class Server {
 public:
  /// Starts listening.
  Server(Api& api, Listener& listener, const ServerOptions& options, const Reporter& reporter);
  ~Server();

  /// Serves on this thread until `stop`. After an engine fault it logs the cause, answers 503 for
  /// a moment, and returns false.
  bool run();
  /// Takes no more work, and ends the open requests within a second. From any thread.
  void stop();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tandem::server
