#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "server/protocol/tool_call.hpp"
#include "tandem/request.hpp"

namespace tandem::server {

constexpr int kMaxChoices = 1024;  ///< Of one request: its prompts times `n`.
constexpr int kMaxStopStrings = 64;
constexpr int kMaxStopBytes = 1024;

class Fields;

enum class Endpoint { kChat, kText, kResponses, kMessages };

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
  bool prompt_logprobs = false;
  bool prompt_only = false;  ///< The one token that the engine gives is dropped.
  CallSyntax calls;          ///< With no format unless they are to be parsed.
  bool parallel_tool_calls = true;
  /// For kResponses: the request's fields that the response repeats.
  std::shared_ptr<const nlohmann::ordered_json> repeated;
};

/// A request to any Endpoint, checked as far as can be without the engine.
struct CompletionRequest {
  std::vector<Request> prompts;  ///< With only their prompt fields set.
  Request settings;              ///< All the other fields.
  int n = 1;
  /// So many of a prompt's last tokens are kept; with -1, as many as leave room for the answer.
  std::optional<int> kept_prompt_tokens;
  /// The field that set `settings.max_tokens`. Empty for a default, which shrinks to fit.
  std::string max_tokens_field;
  ResponseOptions response;
};

/// Throws ApiError.
CompletionRequest read_completion_request(const nlohmann::ordered_json& body, Endpoint endpoint,
                                          const Dialect& dialect);

/// For a protocol that is translated into a chat: copies the fields that are spelled alike, and
/// vLLM's additions.
void copy_shared_fields(const Fields& body, nlohmann::ordered_json& chat);

/// The one prompt of a /tokenize request: `prompt` or `messages`.
Request read_tokenize_request(const nlohmann::ordered_json& body, const Dialect& dialect);

}  // namespace tandem::server
