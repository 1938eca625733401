#include "text/tokenizer/added_tokens.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "text/tokenizer/unicode.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

// A search may read this far from each byte of the text.
constexpr size_t kMaxTokenBytes = 1024;

uint64_t edge(uint32_t node, unsigned char byte) { return uint64_t{node} << 8 | byte; }

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(utf8::back(before).code)) ||
         (!after.empty() && is_word_character(utf8::front(after).code));
}

}  // namespace

AddedToken AddedToken::from_json(const Json& description, bool special_by_default) {
  const auto flag = [&](std::string_view name, bool fallback) {
    return description[name].is_given() ? description[name].truthy() : fallback;
  };
  std::string content = (description.is_dict() ? description["content"] : description).string();
  if (content.empty()) refuse("an added token is empty");
  if (content.size() > kMaxTokenBytes) {
    refuse("an added token of over {} bytes is not supported", kMaxTokenBytes);
  }
  const bool special = flag("special", special_by_default);
  return {.content = std::move(content),
          .special = special,
          .normalized = flag("normalized", !special),
          .single_word = flag("single_word", false),
          .lstrip = flag("lstrip", false),
          .rstrip = flag("rstrip", false)};
}

void AddedTokenFinder::add(std::string_view pattern, const AddedToken& token) {
  uint32_t node = 0;
  for (const char byte : pattern) {
    node = children_.try_emplace(edge(node, byte), children_.size() + 1).first->second;
  }
  tokens_.try_emplace(node, token);
  begins_token_[static_cast<unsigned char>(pattern[0])] = true;
}

AddedTokenFinder::Match AddedTokenFinder::longest_prefix(std::string_view text) const {
  Match match;
  if (!begins_token_[static_cast<unsigned char>(text[0])]) return match;
  uint32_t node = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto child = children_.find(edge(node, text[i]));
    if (child == children_.end()) break;
    node = child->second;
    if (const auto end = tokens_.find(node); end != tokens_.end()) match = {&end->second, i + 1};
  }
  return match;
}

void AddedTokenFinder::split(std::string_view text, const std::function<void(TokenId)>& emit,
                             const std::function<void(std::string_view)>& encode) const {
  size_t done = 0;
  size_t space_end = 0;  // of the last run that was stripped, in which more tokens may be found
  for (size_t at = 0; at < text.size();) {
    const auto [token, size] = longest_prefix(text.substr(at));
    const size_t start = at;
    at += std::max<size_t>(size, 1);
    if (token == nullptr) continue;
    if (token->single_word && touches_word(text.substr(0, start), text.substr(at))) continue;

    std::string_view before = start > done ? text.substr(done, start - done) : "";
    if (token->lstrip) before = utf8::trim_back(before, utf8::is_space);
    if (!before.empty()) encode(before);
    emit(token->id);
    if (token->rstrip && at > space_end) {
      space_end = text.size() - utf8::trim_front(text.substr(at), utf8::is_space).size();
    }
    done = token->rstrip ? space_end : at;
  }
  if (done < text.size()) encode(text.substr(done));
}

}  // namespace tandem
