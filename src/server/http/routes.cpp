#include "server/http/routes.hpp"

#include <algorithm>
#include <charconv>

#include "server/protocol/api_error.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

struct Route {
  const char* path;  ///< One that ends in a slash takes a name after it.
  const char* method;
  bool needs_key;
};

constexpr Route kRoutes[] = {
    {"/v1/chat/completions", "POST", true},
    {"/v1/completions", "POST", true},
    {"/v1/responses", "POST", true},
    {"/v1/messages", "POST", true},
    {"/v1/messages/count_tokens", "POST", true},
    {"/v1/models", "GET", true},
    {"/v1/models/", "GET", true},
    {"/tokenize", "POST", true},
    {"/detokenize", "POST", true},
    {"/tokenizer_info", "GET", true},
    {"/health", "GET", false},
    {"/ping", "GET", false},
    {"/ready", "GET", false},
    {"/metrics", "GET", false},
    {"/version", "GET", false},
};

const Route* find_route(std::string_view path) {
  const Route* found = std::ranges::find_if(kRoutes, [&](const Route& route) {
    const std::string_view own = route.path;
    return own.ends_with('/') ? path.starts_with(own) : path == own;
  });
  return found == std::end(kRoutes) ? nullptr : found;
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* digits = text.data() + i + 1;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

}  // namespace

bool HttpRequest::is_probe() const { return is_among(path, {"/health", "/ping", "/ready"}); }

HttpResponse HttpResponse::from(const std::exception& error, const HttpRequest& request) {
  const ApiError reported = ApiError::from(error);
  const bool anthropic = request.path.starts_with("/v1/messages");
  HttpResponse response{.status = reported.status(),
                        .body = anthropic ? reported.anthropic_body() : reported.body(),
                        .cause = reported.cause()};
  if (response.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (response.status == 429 || response.status == 503)
    response.headers.emplace_back("Retry-After", "1");
  return response;
}

Routes::Routes(AccessOptions access, std::function<std::string()> why_not_ready)
    : access_(std::move(access)), why_not_ready_(std::move(why_not_ready)) {}

Api& Routes::api() const {
  if (Api* attached = api_) return *attached;
  const std::string progress = why_not_ready_();
  throw ApiError(503, fmt::format("the server is starting{}{}; try again later",
                                  progress.empty() ? "" : ", and is ", progress));
}

std::optional<size_t> Routes::key_of(const HttpRequest& request) const {
  const std::optional<size_t> key = access_.key_in(request.authorization);
  return key || request.api_key.empty() ? key : access_.key_in("Bearer " + request.api_key);
}

void Routes::check_access(const HttpRequest& request, bool needs_key) const {
  const bool has_key = key_of(request).has_value();
  if (needs_key && !has_key && !access_.api_keys.empty()) {
    throw ApiError(401, "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"",
                   "", "invalid_api_key");
  }
  // A browser sends a plain POST with no preflight, so withholding the answer is not enough.
  if (!request.origin.empty() && !access_.allows_origin(request.origin)) {
    throw ApiError(403, fmt::format("the origin {} is not allowed; add it to --allowed-origins",
                                    quoted_text(request.origin)));
  }
  if (!has_key && !request.is_probe() && !access_.allows_host(request.host)) {
    throw ApiError(403, fmt::format("the host {} is not a name of this server; use localhost, or "
                                    "add its URL to --allowed-origins",
                                    quoted_text(request.host)));
  }
}

std::optional<HttpResponse> Routes::answer_head(const HttpRequest& request) const try {
  const Route* route = find_route(request.path);
  if (route == nullptr) {
    throw ApiError(404, fmt::format("there is no route {}; use /v1/chat/completions, "
                                    "/v1/completions, /v1/responses, /v1/messages or /v1/models",
                                    quoted_text(request.path)));
  }
  if (request.method == "OPTIONS") {
    return HttpResponse{.content_type = "text/plain",
                        .headers = {{"Access-Control-Allow-Methods", route->method},
                                    {"Access-Control-Allow-Headers", request.requested_headers},
                                    {"Access-Control-Max-Age", "600"}}};
  }
  const std::string method = request.method == "HEAD" ? "GET" : request.method;
  if (method != route->method) {
    HttpResponse response =
        HttpResponse::from(ApiError(405, fmt::format("{} does not take {}; use {}", route->path,
                                                     quoted_text(request.method), route->method)),
                           request);
    response.headers.emplace_back("Allow", route->method);
    return response;
  }
  check_access(request, route->needs_key);
  if (method != "POST") return get(request.path);
  if (draining_) throw shutdown_error();
  api();
  return std::nullopt;
} catch (const std::exception& error) {
  return HttpResponse::from(error, request);
}

HttpResponse Routes::get(const std::string& path) const {
  if (path == "/version") return {.body = R"({"version":")" TANDEM_VERSION R"("})"};
  if (path == "/v1/models" || path == "/v1/models/") return {.body = api().models()};
  if (path == "/tokenizer_info") return {.body = api().tokenizer_info()};
  if (path == "/ping") return {.content_type = "text/plain"};
  if (path == "/health" || path == "/ready") {
    api().engine().metrics();  // throws the engine's fault
    if (path == "/ready" && draining_) throw shutdown_error();
    if (const std::string trouble = path == "/ready" ? why_not_ready_() : ""; !trouble.empty()) {
      throw ApiError(503, trouble);
    }
    return {.content_type = "text/plain"};
  }
  if (path == "/metrics") {
    api().metrics().update(api().engine().metrics());
    return {.body = api().metrics().text(),
            .content_type = "text/plain; version=0.0.4; charset=utf-8"};
  }
  return {.body = api().model(percent_decoded(path.substr(sizeof "/v1/models")))};
}

HttpResponse Routes::answer(const HttpRequest& request) const try {
  if (request.path == "/tokenize") return {.body = api().tokenize(request.body)};
  if (request.path == "/detokenize") return {.body = api().detokenize(request.body)};
  if (request.path == "/v1/messages/count_tokens")
    return {.body = api().count_tokens(request.body)};
  const Endpoint endpoint = request.path == "/v1/completions" ? Endpoint::kText
                            : request.path == "/v1/responses" ? Endpoint::kResponses
                            : request.path == "/v1/messages"  ? Endpoint::kMessages
                                                              : Endpoint::kChat;
  const size_t caller = key_of(request).value_or(0);
  return {.completion = api().complete(endpoint, request.body, request.arrived, caller)};
} catch (const std::exception& error) {
  return HttpResponse::from(error, request);
}

void Routes::finish(const HttpRequest& request, HttpResponse& response) const {
  if (access_.allows_any_origin()) {
    response.headers.emplace_back("Access-Control-Allow-Origin", "*");
  } else {
    response.headers.emplace_back("Vary", "Origin");
    if (access_.allows_origin(request.origin)) {
      response.headers.emplace_back("Access-Control-Allow-Origin", request.origin);
    }
  }
  response.headers.emplace_back("X-Request-Id", request.id);
  if (!request.origin.empty()) {
    response.headers.emplace_back("Access-Control-Expose-Headers", "X-Request-Id");
  }
  if (api_ == nullptr) return;
  const Route* route = find_route(request.path);
  api().metrics().count_response(route == nullptr ? "none" : route->path, response.status);
}

}  // namespace tandem::server
