#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "text/json.hpp"
#include "text/tokenizer/added_tokens.hpp"

namespace tandem {

/// Two of transformers' classes have default tokens, and a normaliser and splits of their own for
/// where no tokenizer.json has any.
enum class TokenizerClass : uint8_t { kGeneric, kGpt2, kQwen2 };

/// tokenizer_config.json, and the older files that it replaced, as transformers 5 combines them.
struct TokenizerConfig {
  explicit TokenizerConfig(const std::filesystem::path& folder);

  /// The content of "eos_token" or the like. Empty if there is none.
  std::string_view named_token(std::string_view name) const;

  Json settings;
  std::string model_type;  // from config.json, or empty
  TokenizerClass tokenizer_class = TokenizerClass::kGeneric;
  /// Whether there is an "added_tokens_decoder", which supersedes the older files.
  bool lists_added_tokens = false;
  std::vector<AddedToken> added_tokens;  // in the order of their ids
  std::vector<std::pair<std::string, AddedToken>> named_tokens;
  std::vector<AddedToken> extra_special_tokens;
};

}  // namespace tandem
