#pragma once

#include <fmt/format.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

namespace tandem::server {

/// A refusal or a failure, as OpenAI reports one.
class ApiError : public std::runtime_error {
 public:
  ApiError(int status, const std::string& message, std::string param = {}, std::string code = {})
      : std::runtime_error(message),
        status_(status),
        param_(std::move(param)),
        code_(std::move(code)) {}

  /// Gives any exception, the engine's included, the status that fits it.
  static ApiError from(const std::exception& error);

  int status() const { return status_; }
  /// The message for a log: a refusal ends where it might begin to quote the client.
  std::string cause() const;
  /// {"error": {"message", "type", "param", "code"}}
  std::string body() const;
  /// {"type": "error", "error": {"type", "message"}}
  std::string anthropic_body() const;

 private:
  int status_;
  std::string param_;
  std::string code_;
};

/// A 400 whose message begins with the field's name.
template <typename... Args>
[[noreturn]] void refuse_field(const std::string& field, fmt::format_string<Args...> format,
                               Args&&... args) {
  throw ApiError(400, field + " " + fmt::format(format, std::forward<Args>(args)...), field);
}

}  // namespace tandem::server
