#include "checkpoint/hub/client.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <thread>

#include "core/error.hpp"

namespace tandem::hub {
namespace {

constexpr int kMaxTries = 5;
constexpr int kMaxRedirects = 10;
constexpr Seconds kBriefPatience{2};
/// The hub counts requests over five minutes.
constexpr int64_t kLongestWaitSeconds = 300;

/// The number that `text` begins with.
std::optional<int64_t> leading_count(std::string_view text) {
  int64_t count = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), count);
  return result.ec == std::errc() && count >= 0 ? std::optional(count) : std::nullopt;
}

/// Whether the same request may fare better later.
bool is_transient(const HttpResponse& response) {
  return !response.failure.empty() || response.status == 408 || response.status == 429 ||
         response.status >= 500;
}

std::string trouble_with(const HttpResponse& response) {
  return response.failure.empty() ? fmt::format("HTTP {}", response.status) : response.failure;
}

/// The hub says when its limit resets as `RateLimit: "resolvers";r=0;t=12`.
int64_t seconds_asked_for(const HttpResponse& response) {
  std::string limit = response.header("ratelimit");
  std::erase(limit, ' ');
  const size_t reset = limit.find(";t=");
  const bool limited = response.status == 429 && reset != std::string::npos;
  return leading_count(limited ? limit.substr(reset + 3) : response.header("retry-after"))
      .value_or(0);
}

/// For a large file the hub redirects to storage, and its X-Linked headers describe the file.
std::optional<RemoteFile> parse_description(const HttpResponse& response, const std::string& name) {
  const auto either = [&](const char* linked, const char* plain) {
    return response.header(response.headers.contains(linked) ? linked : plain);
  };
  std::string etag = either("x-linked-etag", "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  const auto is_safe = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_'; };
  const std::string commit = response.header("x-repo-commit");
  const std::optional<int64_t> size = leading_count(either("x-linked-size", "content-length"));
  if (!size || !is_commit(commit) || etag.empty() || etag.size() > 128 ||
      !std::all_of(etag.begin(), etag.end(), is_safe)) {
    return std::nullopt;
  }
  return RemoteFile{name, commit, etag, *size};
}

/// Where in the file a response's body begins. A server may ignore Range, and send it all.
std::optional<int64_t> start_of_body(const HttpResponse& response) {
  if (response.status != 206) return 0;
  const std::string range = response.header("content-range");
  return range.starts_with("bytes ") ? leading_count(range.substr(6)) : std::nullopt;
}

}  // namespace

Client::Client(std::string model, const Settings& settings, const Reporter& reporter,
               bool persistent)
    : model_(std::move(model)),
      settings_(settings),
      reporter_(reporter),
      persistent_(persistent),
      origin_(origin_of(settings.endpoint).value_or("")),
      address_(settings.endpoint.find('@') == std::string::npos ? settings.endpoint : origin_),
      token_(settings.bearer_token()),
      session_(settings.ca_file, settings.ca_folder) {
  if (origin_.empty()) {
    refuse("HF_ENDPOINT is not a web address; set it to one such as https://huggingface.co");
  }
}

std::string Client::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, model_, url_escape(revision),
                     url_escape(name, "/"));
}

/// Sends `request` along its redirects, keeping what the hub said about the file on the way.
HttpResponse Client::follow(HttpRequest request) {
  request.headers.emplace_back("Accept-Encoding: identity");
  std::map<std::string, std::string> from_hub;
  for (int hop = 0;; ++hop) {
    HttpRequest signed_request = request;
    if (!token_.empty() && origin_of(request.url) == origin_) {
      signed_request.headers.push_back("Authorization: Bearer " + token_);
    }
    HttpResponse response = session_.send(signed_request);
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size"}) {
      if (response.headers.contains(name)) from_hub.emplace(name, response.header(name));
    }
    const bool is_described = !request.on_body && from_hub.size() == 3;
    if (response.redirect.empty() || is_described || hop == kMaxRedirects) {
      for (const auto& [name, value] : from_hub) response.headers[name] = value;
      if (!response.redirect.empty() && !is_described) {
        response.failure = "too many redirects";
        response.unreachable = true;
      }
      return response;
    }
    request.url = response.redirect;
  }
}

void Client::pause_before_retry(const HttpResponse& response, int failures) const {
  const int64_t asked = seconds_asked_for(response);
  if (asked > kLongestWaitSeconds) {
    fail(ErrorKind::kSystem,
         "the hub at {} takes no requests for {} s (HTTP {}); run again then, or set HF_TOKEN for "
         "a higher limit",
         address_, asked, response.status);
  }
  if (asked > 0) {
    reporter_.log(LogLevel::kWarning, "the hub at {} limits the rate of requests; waiting {} s",
                  address_, asked);
  }
  // The time asked for is rounded down.
  std::this_thread::sleep_for(Seconds(asked) + Seconds(0.125 * (1 << failures)));
}

void Client::throw_unavailable(const HttpResponse& response, const std::string& revision) const {
  const std::string code = response.header("x-error-code");
  const char* sign_in = token_.empty() ? "set HF_TOKEN" : "check that your HF_TOKEN may read it";
  if (is_transient(response)) {
    throw Unavailable{fmt::format(
        "the hub at {} cannot be reached ({}); check the name and the network, or download the "
        "model elsewhere and give its folder",
        address_, trouble_with(response))};
  }
  if (code == "GatedRepo") {
    throw Unavailable{
        fmt::format("the model of that name on the hub is gated; accept its terms "
                    "at {}/{}, and {}",
                    address_, model_, sign_in)};
  }
  if (code == "RevisionNotFound") {
    throw Unavailable{
        fmt::format("the model of that name at {} has no revision \"{}\"; give one "
                    "of its branches, tags or commits",
                    address_, revision)};
  }
  const bool is_unknown = code == "RepoNotFound" || response.status == 404;
  throw Unavailable{fmt::format(
      "the hub at {} {} (HTTP {}); check the spelling, and if the model is private, {}", address_,
      is_unknown ? "has no such model" : "refuses to serve it", response.status, sign_in)};
}

std::optional<RemoteFile> Client::describe(const std::string& revision, const std::string& name,
                                           const std::function<void()>& on_absence) {
  const HttpRequest request{.url = url_of(revision, name),
                            .patience = persistent_
                                            ? settings_.answer_timeout
                                            : std::min(settings_.answer_timeout, kBriefPatience)};
  HttpResponse response = follow(request);
  for (int tries = 1; persistent_ && tries < kMaxTries && is_transient(response); ++tries) {
    // A machine with no way out learns so after one try.
    if (response.unreachable && !has_answered_) break;
    pause_before_retry(response, tries);
    response = follow(request);
  }
  if (is_transient(response) && has_answered_) {
    fail(ErrorKind::kSystem,
         "the hub at {} stopped answering about {} of {} ({}); run again to resume", address_, name,
         model_, trouble_with(response));
  }
  if (is_transient(response)) throw_unavailable(response, revision);
  has_answered_ = true;

  // Mirrors send no error code.
  const std::string code = response.header("x-error-code");
  if (code == "EntryNotFound" && on_absence) on_absence();
  if (response.status == 404 && (code.empty() || code == "EntryNotFound")) return std::nullopt;
  if (response.status >= 400) throw_unavailable(response, revision);
  std::optional<RemoteFile> file = parse_description(response, name);
  if (!file || (is_commit(revision) && file->commit != revision)) {
    throw Unavailable{
        fmt::format("{} did not answer as a hub does, with the commit, ETag and size "
                    "of {}; check HF_ENDPOINT and any proxy",
                    address_, name)};
  }
  return file;
}

void Client::download(const RemoteFile& file, int64_t offset,
                      const std::function<void(std::string_view)>& sink) {
  const auto give_up = [&](std::string_view why) {
    fail(ErrorKind::kSystem,
         "cannot download {} of {} from {}: {}; check the network, and run "
         "again to resume",
         file.name, model_, address_, why);
  };
  int failures = 0;  // in a row, with no byte gained
  while (offset < file.size) {
    const int64_t start = offset;
    std::optional<int64_t> position;
    // Each try begins at the hub, as the storage addresses that it hands out expire.
    HttpRequest request{.url = url_of(file.commit, file.name), .patience = settings_.stall_timeout};
    if (offset > 0) request.headers.push_back(fmt::format("Range: bytes={}-", offset));
    request.on_body = [&](const HttpResponse& response, std::string_view bytes) {
      if (!position) position = start_of_body(response);
      if (!position || *position > offset) give_up("the server sent the wrong part of it");
      const int64_t end = *position + std::ssize(bytes);
      if (end > file.size) give_up("the server sent more than the size that it announced");
      if (end > offset) {
        sink(bytes.substr(offset - *position));
        offset = end;
      }
      position = end;
    };
    const HttpResponse response = follow(request);
    if (offset == file.size) return;

    if (response.status >= 400 && !is_transient(response)) {
      if (response.status > 404) give_up(trouble_with(response));
      throw_unavailable(response, file.commit);
    }
    const std::string trouble = is_transient(response) ? trouble_with(response) : "it ended early";
    failures = offset > start ? 0 : failures + 1;
    if (failures == kMaxTries) give_up(trouble);
    reporter_.log(LogLevel::kWarning, "the download of {} broke off ({}); resuming", file.name,
                  trouble);
    pause_before_retry(response, failures);
  }
}

}  // namespace tandem::hub
