#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tandem/request.hpp"

namespace tandem {

enum class FinishReason {
  kStop,    ///< An end-of-sequence token or a stop string.
  kLength,  ///< `max_tokens`, or the end of the context.
};

struct TokenLogprob {
  TokenId id = 0;
  float logprob = 0;
};

/// One generated token. Log-probabilities are the model's own, before penalties and temperature.
struct Token {
  TokenId id = 0;
  /// The text that this token completes: whole UTF-8 characters that cannot begin a stop string.
  /// It may be empty, or hold text that earlier tokens began.
  std::string text{};
  float logprob = 0;
  std::vector<TokenLogprob> top{};  ///< The `Request::top_logprobs` likeliest, best first.
  std::optional<FinishReason> finish_reason{};  ///< Set on the last token.
  bool skipped =
      false;  ///< A special token, which `Request::skip_special_tokens` keeps out of `text`.
};

enum class LogLevel { kDebug, kInfo, kWarning, kError };

/// How far a download or the loading of weights has come.
struct Progress {
  std::string task{};  ///< Such as "downloading model.safetensors".
  std::uint64_t done_bytes = 0;
  std::uint64_t total_bytes = 0;
};

}  // namespace tandem
