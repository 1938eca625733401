#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/protocol/completion_request.hpp"
#include "server/protocol/reply_parser.hpp"
#include "tandem/events.hpp"

namespace tandem::server {

enum class Ending { kStop, kLength, kToolCalls, kAbort, kError };
const char* name_of(Ending ending);

/// What a choice has said and not yet sent: one token's worth in a stream, and otherwise all.
struct Passage {
  int choice = 0;
  const std::vector<TokenId>* prompt = nullptr;  ///< Set in a choice's first passage.
  Reply reply;
  std::vector<Token> tokens;  ///< Kept only if the response shows them.
  int calls_before = 0;
  size_t characters_before = 0;
  std::optional<Ending> ending;
};

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

/// Writes the JSON of one response: whole, or as the chunks of a stream.
class ResponseWriter {
 public:
  using TokenBytes = std::function<std::string(TokenId)>;

  ResponseWriter(const ResponseOptions& options, std::string model, TokenBytes token_bytes);

  /// The chunk that opens a chat choice, and names the role.
  std::string opening_chunk(const Passage& passage, const Usage& usage) const;
  std::string chunk(const Passage& passage, const Usage& usage) const;
  std::string usage_chunk(const Usage& usage) const;
  std::string whole(std::span<const Passage* const> passages, const Usage& usage) const;

 private:
  using Json = nlohmann::ordered_json;

  bool is_chat() const { return options_.endpoint == Endpoint::kChat; }
  std::string envelope(Json choices, const Usage& usage, bool with_usage,
                       const std::vector<TokenId>* prompt) const;
  Json choice(const Passage& passage) const;
  Json message(const Passage& passage) const;
  Json chat_logprobs(const Passage& passage) const;
  Json text_logprobs(const Passage& passage) const;

  ResponseOptions options_;
  std::string model_;
  TokenBytes token_bytes_;
  std::string id_;
  int64_t created_;
};

}  // namespace tandem::server
