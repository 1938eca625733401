#include "text/tokenizer/vocabulary.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "core/error.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

constexpr int64_t kMaxTokenId = (1 << 24) - 1;

/// Printable Latin-1 stands for itself, and the other 68 bytes take U+0100 onwards.
struct Alphabet {
  std::array<char32_t, 256> character_of{};
  std::array<int16_t, 256 + 68> byte_of{};

  constexpr Alphabet() {
    byte_of.fill(-1);
    char32_t spare = 256;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      character_of[byte] = printable ? byte : spare++;
      byte_of[character_of[byte]] = byte;
    }
  }
};
constexpr Alphabet kAlphabet;

/// A spelling that leaves the alphabet, as a special token's may, stands for itself.
void append_bytes(std::string& bytes, std::string_view spelling) {
  const size_t start = bytes.size();
  bool in_alphabet = true;
  utf8::for_each(spelling, [&](char32_t code) {
    const int byte = code < kAlphabet.byte_of.size() ? kAlphabet.byte_of[code] : -1;
    in_alphabet &= byte >= 0;
    bytes += static_cast<char>(byte);
  });
  if (!in_alphabet) bytes.replace(start, std::string::npos, spelling);
}

uint32_t hash_of(std::string_view spelling) { return std::hash<std::string_view>()(spelling); }

}  // namespace

void append_spelling(std::string& spelling, std::string_view bytes) {
  for (const unsigned char byte : bytes) utf8::append(spelling, kAlphabet.character_of[byte]);
}

Vocabulary::Vocabulary(size_t capacity) : by_spelling_(capacity), by_id_(capacity) {}

bool Vocabulary::holds(const Slot& slot, uint32_t hash, std::string_view spelling) const {
  return slot.hash == hash &&
         std::string_view(spellings_.data() + slot.spelling.offset, slot.spelling.size) == spelling;
}

void Vocabulary::add(std::string_view spelling, int64_t id) {
  if (id < 0 || id > kMaxTokenId) refuse("the token '{}' has the impossible id {}", spelling, id);
  const auto span_of_tail = [](const std::string& text, size_t start) {
    return Span{static_cast<uint32_t>(start), static_cast<uint32_t>(text.size() - start)};
  };
  const uint32_t hash = hash_of(spelling);
  spellings_ += spelling;
  by_spelling_.put(hash, [&](const Slot& slot) { return holds(slot, hash, spelling); },
                   {hash, static_cast<TokenId>(id),
                    span_of_tail(spellings_, spellings_.size() - spelling.size())});

  const size_t start = bytes_.size();
  append_bytes(bytes_, spelling);
  if (static_cast<size_t>(id) >= by_id_.size()) by_id_.resize(id + 1);
  by_id_[id] = span_of_tail(bytes_, start);
  longest_token_bytes_ = std::max(longest_token_bytes_, bytes_.size() - start);
  ++size_;
}

TokenId Vocabulary::find(std::string_view spelling) const {
  const uint32_t hash = hash_of(spelling);
  return by_spelling_.find(hash, [&](const Slot& slot) { return holds(slot, hash, spelling); }).id;
}

std::string_view Vocabulary::bytes(TokenId id) const {
  if (static_cast<size_t>(id) >= by_id_.size()) return {};
  return {bytes_.data() + by_id_[id].offset, by_id_[id].size};
}

}  // namespace tandem
