#include "base/utf8.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace tandem::utf8 {
namespace {

struct Sequence {
  enum { kWhole, kCutShort, kInvalid } state;
  size_t size;
};

Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Sequence::kWhole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Sequence::kInvalid, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Sequence::kCutShort, i};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (byte < low || byte > high) return {Sequence::kInvalid, i};
    low = 0x80;
    high = 0xBF;
  }
  return {Sequence::kWhole, size};
}

}  // namespace

void append(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int size = code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
  text += static_cast<char>(0xF00 >> size | code >> 6 * (size - 1));
  for (int i = size - 2; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

bool is_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  return code == 0x85 || code == 0xA0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200A) ||
         code == 0x2028 || code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000;
}

size_t valid_size(std::string_view bytes) {
  size_t size = 0;
  while (size < bytes.size()) {
    const Sequence sequence = first_sequence(bytes.substr(size));
    if (sequence.state != Sequence::kWhole) break;
    size += sequence.size;
  }
  return size;
}

void require_valid(std::string_view bytes, std::string_view what) {
  if (const size_t at = valid_size(bytes); at < bytes.size()) {
    refuse("{} is not valid UTF-8 (byte 0x{:02X} at offset {}); convert it to UTF-8", what,
           static_cast<unsigned char>(bytes[at]), at);
  }
}

size_t append_repaired(std::string& text, std::string_view bytes) {
  while (!bytes.empty()) {
    const Sequence sequence = first_sequence(bytes);
    if (sequence.state == Sequence::kCutShort) break;
    text += sequence.state == Sequence::kWhole ? bytes.substr(0, sequence.size) : kReplacement;
    bytes.remove_prefix(sequence.size);
  }
  return bytes.size();
}

}  // namespace tandem::utf8
