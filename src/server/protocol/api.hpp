#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/protocol/completion.hpp"

namespace tandem::server {

struct ApiOptions {
  /// Requests may use any of these. Responses and metrics carry the first.
  std::vector<std::string> model_names;
  /// Choices running or queued, beyond which a request gets a 429.
  int64_t max_open_choices = std::numeric_limits<int64_t>::max();
  /// The folder or hub id, from which load generators take the tokenizer.
  std::string model_source;
  NamedParsers parsers;
  std::string metrics_prefix = "tandem";
};

/// OpenAI's and Anthropic's protocols over an engine, with no transport: JSON text in, JSON text
/// out. Any thread may call. ApiError::from turns whatever is thrown into a response.
class Api {
 public:
  Api(Engine& engine, ApiOptions options);

  /// Takes as long as tokenising does. The result must not outlive the Api. No two callers share
  /// a cached prefix.
  std::unique_ptr<Completion> complete(Endpoint endpoint, std::string_view body,
                                       Clock::time_point arrived = Clock::now(), size_t caller = 0);
  std::string tokenize(std::string_view body) const;
  /// Of a request to Endpoint::kMessages.
  std::string count_tokens(std::string_view body) const;
  std::string detokenize(std::string_view body) const;
  std::string tokenizer_info() const;
  std::string models() const;
  std::string model(const std::string& name) const;

  const Engine& engine() const { return engine_; }
  Metrics& metrics() { return metrics_; }

 private:
  void check_model(const std::optional<std::string>& name) const;
  nlohmann::ordered_json describe_model(const std::string& name) const;
  std::shared_ptr<void> join_queue(int64_t choices);

  Engine& engine_;
  const ApiOptions options_;
  const Dialect dialect_;
  const int64_t created_;
  Metrics metrics_;
  std::atomic<int64_t> open_choices_ = 0;
};

/// A client's text, made safe for one line of a log or a message: quoted, escaped and cut short.
std::string quoted_text(std::string_view text);

}  // namespace tandem::server
