#include "checkpoint/hub/http.hpp"

#include <curl/curl.h>

#include <algorithm>
#include <cctype>
#include <exception>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::hub {
namespace {

constexpr Seconds kMaxConnectTime{5};

/// One request in flight: the state behind libcurl's callbacks.
struct Exchange {
  CURL* curl;
  const HttpRequest& request;
  HttpResponse response{};
  Clock::time_point last_heard = Clock::now();
  std::exception_ptr thrown{};  // must not unwind through libcurl

  void read_headers() {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    response.status = static_cast<int>(status);
    curl_header* header = nullptr;
    while ((header = curl_easy_nextheader(curl, CURLH_HEADER, -1, header)) != nullptr) {
      response.headers[lower_case(header->name)] = header->value;
    }
  }

  static size_t on_body(char* bytes, size_t, size_t count, void* context) {
    Exchange& self = *static_cast<Exchange*>(context);
    try {
      if (self.response.status == 0) self.read_headers();
      // An error page is dropped, and buys no time: it could be endless.
      if (self.response.status / 100 != 2) return count;
      self.request.on_body(self.response, {bytes, count});
    } catch (...) {
      self.thrown = std::current_exception();
      return CURL_WRITEFUNC_ERROR;
    }
    self.last_heard = Clock::now();
    return count;
  }

  /// libcurl calls this at least once a second, and gives up unless it returns 0.
  static int on_tick(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    const Exchange& self = *static_cast<Exchange*>(context);
    return Clock::now() - self.last_heard > self.request.patience ? 1 : 0;
  }
};

/// Whether a connection was made and then lost, which a second try may well cure.
bool is_interruption(CURLcode code) {
  return code == CURLE_GOT_NOTHING || code == CURLE_RECV_ERROR || code == CURLE_SEND_ERROR ||
         code == CURLE_PARTIAL_FILE || code == CURLE_HTTP2 || code == CURLE_HTTP2_STREAM ||
         code == CURLE_SSL_CONNECT_ERROR;
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpSession::HttpSession(std::string ca_file, std::string ca_folder)
    : ca_file_(std::move(ca_file)),
      ca_folder_(std::move(ca_folder)),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) fail(ErrorKind::kSystem, "libcurl did not start; check its installation");
}

HttpResponse HttpSession::send(const HttpRequest& request) {
  CURL* curl = curl_.get();
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  for (const std::string& line : request.headers) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  }
  Exchange exchange{curl, request};
  char explanation[CURL_ERROR_SIZE] = "";
  const Seconds connect_time = std::min(request.patience, kMaxConnectTime);

  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.on_body ? 0L : 1L);
  if (!request.body.empty()) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.body.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "tandem");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  // Without this, a time-out would still wait for a name look-up that nobody answers.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS,
                   1 + static_cast<long>(connect_time.count() * 1e3));
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, explanation);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Exchange::on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &Exchange::on_tick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (!ca_file_.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, ca_file_.c_str());
  if (!ca_folder_.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, ca_folder_.c_str());

  const CURLcode code = curl_easy_perform(curl);
  exchange.read_headers();
  HttpResponse& response = exchange.response;
  const char* redirect = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) response.redirect = redirect;
  curl_easy_reset(curl);  // drops the pointers into this frame, and keeps the connections

  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  if (code == CURLE_ABORTED_BY_CALLBACK) {
    response.failure = fmt::format("nothing arrived for {:g} s", request.patience.count());
  } else if (code != CURLE_OK) {
    response.failure = explanation[0] != '\0' ? explanation : curl_easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
      response.failure += ", so CURL_CA_BUNDLE may need to name its certificate authority";
    }
  }
  response.unreachable = code != CURLE_OK && !is_interruption(code);
  return std::move(response);
}

std::optional<std::string> origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return std::nullopt;
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
    return lower_case(text != nullptr ? text : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return std::nullopt;
  return fmt::format("{}://{}:{}", scheme, part(CURLUPART_HOST), part(CURLUPART_PORT));
}

std::string url_escape(std::string_view text, std::string_view kept) {
  std::string escaped;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = (byte < 0x80 && std::isalnum(byte) != 0) || c == '-' || c == '.' ||
                       c == '_' || c == '~' || kept.find(c) != std::string_view::npos;
    escaped += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace tandem::hub
