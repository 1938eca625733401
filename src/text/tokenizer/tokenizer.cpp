#include "text/tokenizer/tokenizer.hpp"

#include "core/error.hpp"
#include "text/tokenizer/unicode.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

// Far past any context, and it keeps positions within a word in 32 bits.
constexpr size_t kMaxTextBytes = size_t{64} << 20;

/// Leaves the nested searches of one `encode`.
struct TooManyTokens {};

}  // namespace

Tokenizer::Tokenizer(Parts parts) : parts_(std::move(parts)) {
  for (size_t i = 0; i < parts_.added_tokens.size(); ++i) {
    const AddedToken& token = parts_.added_tokens[i];
    added_positions_[token.id] = i;
    if (token.special && parts_.split_special_tokens) continue;
    if (token.normalized) {
      normalized_finder_.add(parts_.nfc ? to_nfc(token.content) : token.content, token);
    } else {
      raw_finder_.add(token.content, token);
    }
  }
}

std::optional<std::vector<TokenId>> Tokenizer::encode(std::string_view text, size_t max_tokens,
                                                      Rewrite rewrite) const {
  if (text.size() > kMaxTextBytes) {
    refuse("the prompt is longer than {} MiB; shorten it", kMaxTextBytes >> 20);
  }
  std::vector<TokenId> ids;
  Pattern::Workspace pattern_workspace;
  Bpe::Workspace bpe_workspace;
  const auto require_room = [&](size_t more) {
    if (ids.size() + more > max_tokens) throw TooManyTokens();
  };
  const std::function<void(TokenId)> emit = [&](TokenId id) {
    require_room(1);
    ids.push_back(id);
  };
  const PreTokenizer::Visit encode_word = [&](std::string_view word) {
    if (ids.size() + word.size() > max_tokens) require_room(parts_.bpe.fewest_tokens(word));
    parts_.bpe.encode(word, bpe_workspace, ids);
    require_room(0);
  };
  const PreTokenizer::Visit encode_plain = [&](std::string_view plain) {
    parts_.pre_tokenizer.for_each_word(rewrite != nullptr ? rewrite(plain) : plain,
                                       pattern_workspace, encode_word);
  };
  try {
    raw_finder_.split(text, emit, [&](std::string_view raw) {
      normalized_finder_.split(parts_.nfc ? to_nfc(raw) : raw, emit, encode_plain);
    });
  } catch (const TooManyTokens&) {
    return std::nullopt;
  }
  return ids;
}

std::vector<TokenId> Tokenizer::framed(std::vector<TokenId> ids) const {
  ids.insert(ids.begin(), parts_.prefix.begin(), parts_.prefix.end());
  ids.insert(ids.end(), parts_.suffix.begin(), parts_.suffix.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const TokenId> ids) const {
  std::string joined;
  for (const TokenId id : ids) joined += bytes(id);
  std::string text;
  if (utf8::append_repaired(text, joined) != 0) text += utf8::kReplacement;
  return text;
}

std::string_view Tokenizer::bytes(TokenId id) const {
  const auto added = added_positions_.find(id);
  if (added == added_positions_.end()) return parts_.bpe.vocabulary().bytes(id);
  return parts_.added_tokens[added->second].content;
}

bool Tokenizer::is_special(TokenId id) const {
  const auto added = added_positions_.find(id);
  return added != added_positions_.end() && parts_.added_tokens[added->second].special;
}

std::optional<TokenId> Tokenizer::added_token_id(std::string_view content) const {
  for (const AddedToken& token : parts_.added_tokens) {
    if (token.content == content) return token.id;
  }
  return std::nullopt;
}

}  // namespace tandem
