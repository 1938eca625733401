#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/json.hpp"
#include "text/tokenizer/vocabulary.hpp"

namespace tandem {

/// A token that is cut out of the text before BPE sees it.
struct AddedToken {
  std::string content;
  TokenId id = kNoToken;
  bool special = false;      // left out of answers
  bool normalized = false;   // sought after normalising, not before
  bool single_word = false;  // only where no word character touches it
  bool lstrip = false;       // swallows the white space before it
  bool rstrip = false;       // and after it

  /// From a string that is not empty, or an object with "content" and the flags.
  static AddedToken from_json(const Json& description, bool special_by_default);
};

/// Finds added tokens in text: the leftmost first, and there the longest.
class AddedTokenFinder {
 public:
  /// `pattern` is the token's content, as it will appear in the text.
  void add(std::string_view pattern, const AddedToken& token);

  /// In order, calls `emit` with each token found and `encode` with the text between them.
  void split(std::string_view text, const std::function<void(TokenId)>& emit,
             const std::function<void(std::string_view)>& encode) const;

 private:
  struct Match {
    const AddedToken* token = nullptr;
    size_t size = 0;
  };
  Match longest_prefix(std::string_view text) const;

  // A trie whose root is node 0.
  std::unordered_map<uint64_t, uint32_t> children_;  // by node << 8 | byte
  std::unordered_map<uint32_t, AddedToken> tokens_;  // by the node where they end
  std::vector<bool> begins_token_ = std::vector<bool>(256);
};

}  // namespace tandem
