#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "util/poll.hpp"

namespace tandem::hub {

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // names in lower case
  std::string redirect;                        // the absolute address that a 3xx points to
  std::string failure;                         // why the exchange broke off, if it did
  bool unreachable = false;  // the failure is that nobody answered, or nobody trustworthy

  /// Empty if absent.
  std::string header(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  Seconds patience{};  // for the connection and the headers, and then for each next byte
  /// Receives the body of a 2xx response, and may throw. Without it the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view bytes)> on_body;
  std::string body;  // with one, the request is a POST
};

/// Sends one request at a time, reusing connections. It follows no redirect.
class HttpSession {
 public:
  /// Empty paths leave the system's certificates in use.
  HttpSession(std::string ca_file, std::string ca_folder);

  HttpResponse send(const HttpRequest& request);

 private:
  std::string ca_file_;
  std::string ca_folder_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

/// Such as "https://host:443". Nothing unless `url` is an HTTP or HTTPS address.
std::optional<std::string> origin_of(const std::string& url);

/// Percent-encodes all but unreserved characters and those in `kept`.
std::string url_escape(std::string_view text, std::string_view kept = "");

}  // namespace tandem::hub
