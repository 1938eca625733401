#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/request.hpp"
#include "text/tokenizer/flat_table.hpp"

namespace tandem {

inline constexpr TokenId kNoToken = -1;

/// Appends `bytes` as tokenizer files spell them, in GPT-2's alphabet of printable characters.
void append_spelling(std::string& spelling, std::string_view bytes);

/// The tokens of a BPE model, by spelling and by id.
class Vocabulary {
 public:
  /// Room for `capacity` calls of `add`.
  explicit Vocabulary(size_t capacity = 0);

  void add(std::string_view spelling, int64_t id);

  size_t size() const { return size_; }
  size_t longest_token_bytes() const { return longest_token_bytes_; }
  /// kNoToken if there is none.
  TokenId find(std::string_view spelling) const;
  /// Empty for an id that is not defined.
  std::string_view bytes(TokenId id) const;

 private:
  struct Span {
    uint32_t offset = 0;
    uint32_t size = 0;
  };
  struct Slot {
    uint32_t hash = 0;
    TokenId id = kNoToken;
    Span spelling;

    bool empty() const { return id == kNoToken; }
  };

  bool holds(const Slot& slot, uint32_t hash, std::string_view spelling) const;

  std::string spellings_;
  std::string bytes_;
  FlatTable<Slot> by_spelling_;
  std::vector<Span> by_id_;  // into bytes_
  size_t size_ = 0;
  size_t longest_token_bytes_ = 1;
};

}  // namespace tandem
