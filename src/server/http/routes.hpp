#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/http/access.hpp"
#include "server/protocol/api.hpp"

namespace tandem::server {

struct HttpRequest {
  /// Whether a supervisor asks how the server is.
  bool is_probe() const;

  std::string id;  ///< The client's X-Request-Id, or a new one.
  std::string method;
  std::string path;  ///< With no query.
  std::string authorization;
  std::string api_key;  ///< Anthropic's header.
  std::string host;
  std::string origin;
  std::string requested_headers;  ///< Of a CORS preflight.
  std::string body;
  Clock::time_point arrived;
};

struct HttpResponse {
  /// In the protocol of the request's route.
  static HttpResponse from(const std::exception& error, const HttpRequest& request);

  int status = 200;
  std::string body;
  const char* content_type = "application/json";
  std::vector<std::pair<const char*, std::string>> headers;
  /// If set, the answer is yet to come from this.
  std::unique_ptr<Completion> completion;
  std::string cause;  ///< Of a failure, for the log.
};

/// What each method and path means, and who may use it. It knows nothing of sockets.
class Routes {
 public:
  /// `why_not_ready` is as in ServerOptions.
  Routes(AccessOptions access, std::function<std::string()> why_not_ready);

  /// Until then, all that needs the model gets a 503.
  void attach(Api& api) { api_ = &api; }
  /// From then on, so does each new POST.
  void drain() { draining_ = true; }

  /// Answers, at once, whatever needs no body: so a stranger's body is never read.
  std::optional<HttpResponse> answer_head(const HttpRequest& request) const;
  /// Answers the rest. It may take seconds, and any thread may call it.
  HttpResponse answer(const HttpRequest& request) const;
  /// Adds the id and the CORS headers to a response that is about to be sent, and counts it.
  void finish(const HttpRequest& request, HttpResponse& response) const;

 private:
  std::optional<size_t> key_of(const HttpRequest& request) const;
  void check_access(const HttpRequest& request, bool needs_key) const;
  HttpResponse get(const std::string& path) const;

  Api& api() const;

  std::atomic<Api*> api_ = nullptr;
  bool draining_ = false;
  AccessOptions access_;
  std::function<std::string()> why_not_ready_;
};

}  // namespace tandem::server
