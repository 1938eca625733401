#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "server/http/server.hpp"

namespace tandem::server {

/// The client's, if a header and a log line can carry it as it is.
inline std::string request_id(std::string_view given) {
  constexpr size_t kMaxBytes = 128;
  const auto is_plain = [](char c) { return c > ' ' && c <= '~'; };
  const bool usable =
      !given.empty() && given.size() <= kMaxBytes && std::ranges::all_of(given, is_plain);
  return usable ? std::string(given) : random_id("req_");
}

/// Supervisors and dashboards ask every few seconds, so their requests are only for debugging.
inline RequestRecord record_of(const HttpRequest& request, int status, const Usage& usage,
                               std::string cause) {
  const bool routine = request.is_probe() || (status < 400 && request.method != "POST");
  return {.level = routine        ? LogLevel::kDebug
                   : status < 400 ? LogLevel::kInfo
                                  : LogLevel::kWarning,
          .id = request.id,
          .target = quoted_text(request.method + " " + request.path),
          .status = status,
          .seconds = Seconds(Clock::now() - request.arrived).count(),
          .usage = usage,
          .cause = std::move(cause)};
}

}  // namespace tandem::server
