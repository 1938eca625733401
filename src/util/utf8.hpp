#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tandem::utf8 {

inline constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Character {
  char32_t code;
  size_t size;  // in bytes
};

constexpr bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

/// The first character of valid, non-empty text.
inline Character front(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i) code = code << 6 | (text[i] & 0x3F);
  return {code, size};
}

/// The last character of valid, non-empty text.
inline Character back(std::string_view text) {
  size_t start = text.size() - 1;
  while (is_continuation(text[start])) --start;
  return front(text.substr(start));
}

template <typename Visit>
void for_each(std::string_view text, Visit&& visit) {
  while (!text.empty()) {
    const Character character = front(text);
    visit(character.code);
    text.remove_prefix(character.size);
  }
}

template <typename Predicate>
std::string_view trim_front(std::string_view text, Predicate&& drop) {
  while (!text.empty() && drop(front(text).code)) text.remove_prefix(front(text).size);
  return text;
}

template <typename Predicate>
std::string_view trim_back(std::string_view text, Predicate&& drop) {
  while (!text.empty() && drop(back(text).code)) text.remove_suffix(back(text).size);
  return text;
}

void append(std::string& text, char32_t code);
size_t count_characters(std::string_view text);

/// Unicode's White_Space property.
bool is_space(char32_t code);

/// The offset of the first byte that is not UTF-8, else the size.
size_t valid_size(std::string_view bytes);

/// Refuses bytes that are not UTF-8, calling them `what`.
void require_valid(std::string_view bytes, std::string_view what);

/// Appends `bytes` to `text`, with U+FFFD for each maximal invalid sequence as Unicode recommends.
/// Returns how many bytes at the end were left out because they may yet become a character.
size_t append_repaired(std::string& text, std::string_view bytes);

}  // namespace tandem::utf8
