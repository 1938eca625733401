#include "server/protocol/batch_line.hpp"

#include <openssl/sha.h>

#include <array>

#include "core/error.hpp"
#include "server/protocol/json.hpp"

namespace tandem::server {
namespace {

constexpr size_t kDigestBytesInId = 8;

std::string id_of(const BatchLine& line) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(line.text.data()), line.text.size(), digest.data());
  std::string id = fmt::format("batch_req_{}_", line.index);
  for (size_t i = 0; i < kDigestBytesInId; ++i) id += fmt::format("{:02x}", digest[i]);
  return id;
}

std::string opening_with(const std::string& id) { return fmt::format(R"({{"id":"{}",)", id); }

Endpoint read_endpoint(const Fields& line) {
  if (const std::string method = line.text("method").value_or("POST"); method != "POST") {
    refuse_field("method", "is {}; give \"POST\"", shown(method));
  }
  const Json& url = line.require("url");
  // Azure's files leave the version out.
  if (url == "/v1/chat/completions" || url == "/chat/completions") return Endpoint::kChat;
  if (url == "/v1/completions" || url == "/completions") return Endpoint::kText;
  refuse_field("url", "is {}; give /v1/chat/completions or /v1/completions", shown(url));
}

}  // namespace

std::string result_opening(const BatchLine& line) { return opening_with(id_of(line)); }

std::string result_opening(int64_t index) { return fmt::format(R"({{"id":"batch_req_{}_)", index); }

std::optional<ResultSummary> summarise_result(std::string_view text) {
  const auto top_level_only = [](int depth, Json::parse_event_t, Json&) { return depth < 2; };
  const Json result = Json::parse(text, top_level_only, /*allow_exceptions=*/false);
  if (!result.is_object() || !result.contains("error")) return std::nullopt;
  const Json fingerprint = result.value("model_fingerprint", Json());
  return ResultSummary{!result["error"].is_null(),
                       fingerprint.is_string() ? fingerprint.get<std::string>() : ""};
}

BatchRequest::BatchRequest(Api& api, const BatchLine& line, std::string fingerprint,
                           const std::function<void()>& wake)
    : number_(line.number), id_(id_of(line)), fingerprint_(std::move(fingerprint)) {
  try {
    submit(api, line.text);
    completion_->on_ready(wake);
  } catch (const std::exception& error) {
    finish_with(error);
  }
}

void BatchRequest::submit(Api& api, const std::string& text) {
  if (text.size() > kMaxBatchLineBytes) {
    throw ApiError(413, fmt::format("the line is over {} bytes; shorten it", kMaxBatchLineBytes));
  }
  const Json json = parse_body(text, "the line");
  const Fields line(json);
  if (const Json* given = line.find("custom_id")) custom_id_ = to_text(*given);
  const Endpoint endpoint = read_endpoint(line);
  const Json& body = line.require("body");
  if (line.object("body").flag("stream").value_or(false)) {
    refuse_field("body.stream", "is true, but a batch's results are whole; leave it out");
  }
  completion_ = api.complete(endpoint, to_text(body));
}

void BatchRequest::advance() {
  try {
    std::vector<std::string> no_events;
    while (completion_->advance(no_events)) {
    }
    if (completion_->done()) finish(200, completion_->body(), "null");
  } catch (const std::exception& error) {
    finish_with(error);
  }
}

void BatchRequest::finish(int status, const std::string& body, const std::string& error) {
  completion_.reset();
  result_ = fmt::format(
      R"({}"custom_id":{},"response":{{"status_code":{},"request_id":"{}","body":{}}},"error":{},)"
      R"("model_fingerprint":"{}"}})"
      "\n",
      opening_with(id_), custom_id_, status, id_, body, error, fingerprint_);
}

void BatchRequest::finish_with(const std::exception& error) {
  const ApiError reported = ApiError::from(error);
  // Every later line would fail too.
  if (reported.status() == 503) fail(ErrorKind::kSystem, "{}", error.what());
  complaint_ = fmt::format("line {}: {}", number_, error.what());
  const std::string body = reported.body();
  const Json detail = Json::parse(body).at("error");
  const Json& code = detail.at(detail.at("code").is_null() ? "type" : "code");
  finish(reported.status(), body, to_text({{"code", code}, {"message", *complaint_}}));
}

}  // namespace tandem::server
