#include "text/tokenizer/bpe.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace tandem {
namespace {

constexpr uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, size_t merge_capacity)
    : vocabulary_(std::move(vocabulary)), merges_(merge_capacity) {
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    std::string spelling;
    append_spelling(spelling, std::string(1, static_cast<char>(byte)));
    byte_tokens_[byte] = vocabulary_.find(spelling);
  }
}

void Bpe::add_merge(std::string_view left, std::string_view right) {
  const auto id_of = [&](std::string_view spelling) {
    const TokenId id = vocabulary_.find(spelling);
    if (id == kNoToken) {
      refuse("merge {} needs '{}', which is not in the vocabulary", merge_count_ + 1, spelling);
    }
    return id;
  };
  const uint64_t pair = pack(id_of(left), id_of(right));
  const TokenId result = id_of(joined_.assign(left).append(right));
  const auto same_pair = [&](const Merge& merge) { return merge.pair == pair; };
  merges_.put(pair, same_pair, {pair, ++merge_count_, result});
}

void Bpe::add_merge(std::string_view line) {
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) refuse("merge {} is not a pair", merge_count_ + 1);
  add_merge(line.substr(0, space), line.substr(space + 1));
}

const Bpe::Merge& Bpe::find_merge(TokenId left, TokenId right) const {
  const uint64_t pair = pack(left, right);
  return merges_.find(pair, [&](const Merge& merge) { return merge.pair == pair; });
}

void Bpe::encode(std::string_view word, Workspace& workspace, std::vector<TokenId>& ids) const {
  if (options_.ignore_merges) {
    workspace.spelling_.clear();
    append_spelling(workspace.spelling_, word);
    if (const TokenId id = vocabulary_.find(workspace.spelling_); id != kNoToken) {
      return ids.push_back(id);
    }
  }
  start_symbols(word, workspace);
  merge_symbols(workspace);
  for (const Workspace::Symbol& symbol : workspace.symbols_) {
    if (symbol.id != kNoToken) ids.push_back(symbol.id);
  }
}

size_t Bpe::fewest_tokens(std::string_view word) const {
  const auto has_token = [&](unsigned char byte) { return byte_tokens_[byte] != kNoToken; };
  return std::count_if(word.begin(), word.end(), has_token) / vocabulary_.longest_token_bytes();
}

void Bpe::start_symbols(std::string_view word, Workspace& workspace) const {
  auto& symbols = workspace.symbols_;
  symbols.clear();
  bool after_unknown = false;
  for (const unsigned char byte : word) {
    const bool unknown = byte_tokens_[byte] == kNoToken;
    const TokenId id = unknown ? options_.unknown : byte_tokens_[byte];
    if (id != kNoToken && !(unknown && after_unknown && options_.fuse_unknown)) {
      const auto position = static_cast<int32_t>(symbols.size());
      symbols.push_back({id, position - 1, position + 1});
    }
    after_unknown = unknown;
  }
  if (!symbols.empty()) symbols.back().next = -1;
}

// Entries that a neighbouring merge has overtaken stay in the queue, and are skipped in their turn.
void Bpe::merge_symbols(Workspace& workspace) const {
  auto& symbols = workspace.symbols_;
  auto& queue = workspace.queue_;
  const auto merge_at = [&](int32_t position) -> const Merge* {
    if (position < 0 || symbols[position].next < 0) return nullptr;
    const Merge& merge = find_merge(symbols[position].id, symbols[symbols[position].next].id);
    return merge.empty() ? nullptr : &merge;
  };
  const auto offer = [&](int32_t position) {
    if (const Merge* merge = merge_at(position)) queue.push({merge->rank, position});
  };

  queue.start(symbols.size());
  for (size_t position = 0; position < symbols.size(); ++position) offer(position);
  while (!queue.empty()) {
    const auto [rank, position] = queue.pop();
    const Merge* merge = merge_at(position);
    if (merge == nullptr || merge->rank != rank) continue;

    Workspace::Symbol& left = symbols[position];
    Workspace::Symbol& right = symbols[left.next];
    left = {merge->result, left.previous, right.next};
    right = {kNoToken, -1, -1};
    if (left.next >= 0) symbols[left.next].previous = position;
    offer(left.previous);
    offer(position);
  }
}

}  // namespace tandem
