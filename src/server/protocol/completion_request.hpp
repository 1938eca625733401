#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "server/protocol/dialect.hpp"
#include "tandem/request.hpp"

namespace tandem::server {

constexpr int kMaxChoices = 1024;  ///< Of one request: its prompts times `n`.
constexpr int kMaxStopStrings = 64;
constexpr int kMaxStopBytes = 1024;

enum class Endpoint { kChat, kText };

/// What the response holds, and how it is sent.
struct ResponseOptions {
  Endpoint endpoint = Endpoint::kChat;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool logprobs = false;
  bool echo = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;
  ToolFormat tool_format = ToolFormat::kNone;  ///< kNone unless calls are to be parsed.
  bool parallel_tool_calls = true;
};

/// A chat or text completion request, checked as far as can be without the engine.
struct CompletionRequest {
  std::vector<Request> prompts;  ///< With only their prompt fields set.
  Request settings;              ///< All the other fields.
  int n = 1;
  /// The field that set `settings.max_tokens`. Empty for a default, which shrinks to fit.
  std::string max_tokens_field;
  ResponseOptions response;
};

/// Throws ApiError.
CompletionRequest read_completion_request(const nlohmann::ordered_json& body, Endpoint endpoint,
                                          const Dialect& dialect);

/// The one prompt of a /tokenize request: `prompt` or `messages`.
Request read_tokenize_request(const nlohmann::ordered_json& body, const Dialect& dialect);

}  // namespace tandem::server
