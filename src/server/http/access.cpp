#include "server/http/access.hpp"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>
#include <array>

#include "util/strings.hpp"

namespace tandem::server {
namespace {

/// Compares digests, so that the time taken shows neither a key's length nor a matching prefix.
bool same_secret(std::string_view one, std::string_view other) {
  const auto digest = [](std::string_view text) {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> bytes{};
    SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), bytes.data());
    return bytes;
  };
  return CRYPTO_memcmp(digest(one).data(), digest(other).data(), SHA256_DIGEST_LENGTH) == 0;
}

/// Of an origin or a Host header, without scheme and port.
std::string host_in(std::string_view text) {
  if (const size_t scheme = text.find("://"); scheme != text.npos) text.remove_prefix(scheme + 3);
  const size_t port = text.find(':', text.starts_with('[') ? text.find(']') : 0);
  return lower_case(std::string(text.substr(0, port)));
}

std::optional<uint32_t> as_ipv4(const std::string& host) {
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) != 1) return std::nullopt;
  return ntohl(address.s_addr);
}

bool is_this_machine(const std::string& host) {
  return host == "localhost" || host.ends_with(".localhost") || host == "[::1]" ||
         as_ipv4(host).value_or(0) >> 24 == IN_LOOPBACKNET;
}

}  // namespace

std::optional<size_t> AccessOptions::key_in(const std::string& authorization) const {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return std::nullopt;
  const std::string_view given = trimmed(std::string_view(authorization).substr(kScheme.size()));
  std::optional<size_t> found;
  for (size_t i = 0; i < api_keys.size(); ++i) {
    if (same_secret(given, api_keys[i])) found = i;
  }
  return found;
}

bool AccessOptions::allows_any_origin() const {
  return std::ranges::count(allowed_origins, "*") > 0;
}

bool AccessOptions::allows_origin(std::string_view origin) const {
  return allows_any_origin() || is_this_machine(host_in(origin)) ||
         std::ranges::count(allowed_origins, origin) > 0;
}

bool AccessOptions::allows_host(std::string_view host) const {
  if (!loopback_name || host.empty() || allows_any_origin()) return true;
  const std::string name = host_in(host);
  const bool is_address = as_ipv4(name) || name.starts_with('[');
  return is_address || is_this_machine(name) || name == lower_case(*loopback_name) ||
         std::ranges::count(allowed_origins, name, host_in) > 0;
}

}  // namespace tandem::server
