#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/hub/cache.hpp"
#include "checkpoint/hub/http.hpp"
#include "checkpoint/hub/settings.hpp"
#include "core/reporter.hpp"

namespace tandem::hub {

/// The hub is out of reach, or will not serve a model. The caller knows what else was tried, and
/// so makes the Error. `reason` reads "what is wrong; what to do".
struct Unavailable {
  std::string reason;
};

/// One model's files on the hub. It uses only /resolve/ addresses, which every mirror serves.
class Client {
 public:
  /// With `persistent` false, a question gets one brief try.
  Client(std::string model, const Settings& settings, const Reporter& reporter, bool persistent);

  /// The hub's address with no password in it, for messages.
  const std::string& address() const { return address_; }

  /// Nothing if the hub has no such file. Calls `on_absence` if the hub itself says so. Throws
  /// Unavailable.
  std::optional<RemoteFile> describe(const std::string& revision, const std::string& name,
                                     const std::function<void()>& on_absence = {});

  /// Hands `sink` each byte of `file` from `offset` on, once and in order, resuming after a break.
  void download(const RemoteFile& file, int64_t offset,
                const std::function<void(std::string_view)>& sink);

 private:
  std::string url_of(const std::string& revision, const std::string& name) const;
  HttpResponse follow(HttpRequest request);
  void pause_before_retry(const HttpResponse& response, int failures) const;
  [[noreturn]] void throw_unavailable(const HttpResponse& response,
                                      const std::string& revision) const;

  std::string model_;
  const Settings& settings_;
  const Reporter& reporter_;
  bool persistent_;
  bool has_answered_ = false;
  std::string origin_;
  std::string address_;
  std::string token_;
  HttpSession session_;
};

}  // namespace tandem::hub
