#include "server/protocol/api_error.hpp"

#include <algorithm>

#include "server/protocol/json.hpp"
#include "tandem/error.hpp"

namespace tandem::server {
namespace {

const char* error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

const char* anthropic_error_type(int status) {
  if (status == 403) return "permission_error";
  if (status == 404) return "not_found_error";
  if (status == 413) return "request_too_large";
  return status < 500 ? error_type(status) : "api_error";
}

}  // namespace

ApiError ApiError::from(const std::exception& error) {
  if (const auto* ours = dynamic_cast<const ApiError*>(&error)) return *ours;
  const auto* engines = dynamic_cast<const Error*>(&error);
  if (engines == nullptr || engines->kind() == ErrorKind::kModel) return {500, error.what()};
  return {engines->kind() == ErrorKind::kInput ? 400 : 503, error.what()};
}

std::string ApiError::cause() const {
  const std::string_view message = what();
  if (status_ >= 500) return what();
  const size_t from = message.starts_with(param_) ? param_.size() : 0;
  size_t end = std::min(message.find_first_of("\"`{[", from), message.find(": ", from));
  end = std::min(end, message.find(" '", from));
  return end == std::string_view::npos ? what() : fmt::format("{}...", message.substr(0, end));
}

std::string ApiError::body() const {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  return to_text({{"error",
                   {{"message", what()},
                    {"type", error_type(status_)},
                    {"param", or_null(param_)},
                    {"code", or_null(code_)}}}});
}

std::string ApiError::anthropic_body() const {
  return to_text({{"type", "error"},
                  {"error", {{"type", anthropic_error_type(status_)}, {"message", what()}}}});
}

}  // namespace tandem::server
