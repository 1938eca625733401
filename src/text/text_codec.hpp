#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "tandem/request.hpp"

namespace tandem {

/// A model's tokenizer and chat template. Safe to use from many threads.
class TextCodec {
 public:
  /// Whether `folder` has a tokenizer at all. Without one, only token ids can be used.
  static bool exists_in(const std::filesystem::path& folder);

  /// The other two are as in EngineOptions.
  explicit TextCodec(const std::filesystem::path& folder, const std::string& chat_template = {},
                     const std::string& default_chat_template_kwargs = {});
  ~TextCodec();

  bool has_chat_template() const;
  /// Its source; that of the one for tools, where there are several.
  std::string chat_template() const;
  /// The `eos_token` of the tokenizer's own config.
  std::optional<TokenId> eos_token() const;
  /// By name, such as "bos_token".
  const std::map<std::string, std::string>& special_tokens() const;

  /// Renders and encodes whichever prompt field of `request` is set; token ids are decoded.
  Prompt prepare(const Request& request) const;
  /// The same, or nothing if there are over `max_tokens`, which shows before all are made.
  std::optional<Prompt> prepare_within(const Request& request, size_t max_tokens) const;

  /// What a generated token adds to the answer: bytes, perhaps part of a character. Empty for a
  /// special token and for an id that the tokenizer does not define.
  std::string_view answer_bytes(TokenId id) const;
  /// The same, but a special token has its text.
  std::string_view bytes(TokenId id) const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace tandem
