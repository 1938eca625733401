#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/flat_table.hpp"
#include "text/tokenizer/merge_queue.hpp"
#include "text/tokenizer/vocabulary.hpp"

namespace tandem {

/// Byte-pair encoding of single words, in time linear in their length.
class Bpe {
 public:
  struct Options {
    bool ignore_merges = false;  // a word that is a token is taken whole
    TokenId unknown = kNoToken;  // for a byte with no token, which is otherwise dropped
    bool fuse_unknown = false;
  };

  /// Buffers that one thread reuses from word to word.
  class Workspace {
    friend class Bpe;
    struct Symbol {
      TokenId id;  // kNoToken once merged into the one before
      int32_t previous;
      int32_t next;
    };
    std::vector<Symbol> symbols_;
    MergeQueue queue_;
    std::string spelling_;
  };

  /// Room for `merge_capacity` calls of `add_merge`.
  Bpe(Vocabulary vocabulary, size_t merge_capacity);

  /// Adds the merge of the next rank.
  void add_merge(std::string_view left, std::string_view right);
  /// The same, spelled "left right".
  void add_merge(std::string_view line);
  void set_options(const Options& options) { options_ = options; }

  const Vocabulary& vocabulary() const { return vocabulary_; }
  void encode(std::string_view word, Workspace& workspace, std::vector<TokenId>& ids) const;
  /// A lower bound on the ids that `encode` gives, found without merging.
  size_t fewest_tokens(std::string_view word) const;

 private:
  struct Merge {
    uint64_t pair = 0;
    uint32_t rank = 0;
    TokenId result = kNoToken;

    bool empty() const { return result == kNoToken; }
  };

  const Merge& find_merge(TokenId left, TokenId right) const;
  void start_symbols(std::string_view word, Workspace& workspace) const;
  void merge_symbols(Workspace& workspace) const;

  Vocabulary vocabulary_;
  std::array<TokenId, 256> byte_tokens_{};
  FlatTable<Merge> merges_;
  uint32_t merge_count_ = 0;
  std::string joined_;  // reused by add_merge
  Options options_;
};

}  // namespace tandem
