#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer/added_tokens.hpp"
#include "text/tokenizer/bpe.hpp"
#include "text/tokenizer/pre_tokenizer.hpp"

namespace tandem {

/// A byte-level BPE tokenizer. It cuts out added tokens, normalises, splits into words and merges.
class Tokenizer {
 public:
  struct Parts {
    Bpe bpe;
    PreTokenizer pre_tokenizer;
    bool nfc = false;
    std::vector<AddedToken> added_tokens;  // distinct, and with their ids
    bool split_special_tokens = false;     // special tokens in text are ordinary text
    std::vector<TokenId> prefix;           // what `framed` adds, such as BOS
    std::vector<TokenId> suffix;
  };

  using Rewrite = std::string (*)(std::string_view);

  explicit Tokenizer(Parts parts);

  /// The ids of valid UTF-8, with nothing added. Gives up once they must exceed `max_tokens`.
  /// `rewrite` applies to the text between added tokens.
  std::optional<std::vector<TokenId>> encode(std::string_view text, size_t max_tokens,
                                             Rewrite rewrite = nullptr) const;
  /// Adds what the tokenizer puts around a text.
  std::vector<TokenId> framed(std::vector<TokenId> ids) const;
  /// Valid UTF-8, special tokens included.
  std::string decode(std::span<const TokenId> ids) const;

  /// Empty for an id that is not defined.
  std::string_view bytes(TokenId id) const;
  bool is_special(TokenId id) const;
  std::optional<TokenId> added_token_id(std::string_view content) const;
  const std::vector<AddedToken>& added_tokens() const { return parts_.added_tokens; }

 private:
  Parts parts_;
  AddedTokenFinder raw_finder_;
  AddedTokenFinder normalized_finder_;
  std::unordered_map<TokenId, size_t> added_positions_;
};

}  // namespace tandem
