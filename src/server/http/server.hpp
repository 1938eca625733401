#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "core/reporter.hpp"
#include "server/http/listener.hpp"
#include "server/http/routes.hpp"
#include "util/poll.hpp"

namespace tandem::server {

/// How a request ended. It holds none of the client's text but the id and the escaped path.
struct RequestRecord {
  LogLevel level;
  std::string id;
  std::string target;  ///< The method and the path, quoted.
  int status;          ///< Of a stream that failed, the failure's; 499 if the client left.
  double seconds;
  Usage usage;
  std::string cause;
};

struct ServerOptions {
  AccessOptions access;
  size_t max_header_bytes = size_t{32} << 10;
  size_t max_body_bytes = size_t{16} << 20;
  size_t body_budget_bytes = size_t{256} << 20;
  size_t max_connections = 8192;
  /// For a request's headers, for its body, for taking more of a response, and between requests.
  Seconds client_timeout{30};
  /// Between status lines. Zero for none.
  Seconds log_interval{10};
  /// While the model loads, how far it is; later, what holds it up, if anything does.
  std::function<std::string()> why_not_ready;
  std::function<void(const RequestRecord&)> on_request;
};

/// Connections beyond ServerOptions::max_connections, which get an answer only to a probe.
constexpr size_t kSpareConnections = 64;

/// Serves an Api over HTTP/1.1. One thread runs every connection; a few more parse and tokenise.
class Server {
 public:
  /// Answers probes from now on.
  Server(Listener& listener, const ServerOptions& options, const Reporter& reporter);
  ~Server();

  /// `api` must outlive the server.
  void serve(Api& api);
  /// Returns once it has stopped. After an engine fault it logs the cause, answers 503 for a
  /// moment, and returns false.
  bool wait();
  /// Takes no more work, gives the open requests `patience`, and then ends them within a second.
  /// From any thread; a later call may shorten the time.
  void stop(Seconds patience);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tandem::server
