#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::server {

/// Who may call.
struct AccessOptions {
  /// Which of `api_keys` an Authorization header holds.
  std::optional<size_t> key_in(const std::string& authorization) const;
  bool allows_any_origin() const;
  bool allows_origin(std::string_view origin) const;
  /// Whether a Host header is one that no other site can point here, by DNS rebinding.
  bool allows_host(std::string_view host) const;

  std::vector<std::string> api_keys;         ///< With none, anyone may call.
  std::vector<std::string> allowed_origins;  ///< Beside this machine's own pages.
  /// The name or address of a server on loopback. Any other answers to all names.
  std::optional<std::string> loopback_name;
};

}  // namespace tandem::server
