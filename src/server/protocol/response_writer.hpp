#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/protocol/api_error.hpp"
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
  std::vector<Token> scored;  ///< There too: the prompt's tokens but the first, if asked for.
  Reply reply;
  std::vector<Token> tokens;  ///< Kept only if the response shows them.
  int calls_before = 0;
  size_t characters_before = 0;
  std::optional<Ending> ending;
  std::string stop_string;  ///< That ended it, if the parser found it.
};

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;  ///< Of those.
};

/// Server-sent events, each as it goes on the wire.
using Events = std::vector<std::string>;

/// Writes one response in an endpoint's protocol: whole, or as the events of a stream.
class ResponseWriter {
 public:
  using TokenBytes = std::function<std::string(TokenId)>;

  static std::unique_ptr<ResponseWriter> make(const ResponseOptions& options, std::string model,
                                              TokenBytes token_bytes);
  virtual ~ResponseWriter() = default;

  /// For each choice, before any passage.
  virtual void open(const Passage& first, const Usage& usage, Events& events) = 0;
  /// The `last` passage of all ends the stream.
  virtual void add(const Passage& passage, const Usage& usage, bool last, Events& events) = 0;
  /// Ends the stream, opened or not.
  virtual void fail(const ApiError& error, const Usage& usage, Events& events) = 0;

  virtual std::string whole(std::span<const Passage* const> passages, const Usage& usage) = 0;
};

/// With no `name` it is only data.
std::string server_event(std::string_view name, std::string_view data);
std::string random_id(const char* prefix);
/// What ends a stream whose protocol has no word for Ending::kAbort.
ApiError shutdown_error();

}  // namespace tandem::server
