#include "util/utf8.hpp"

#include <unicode/uchar.h>
#include <unicode/utf8.h>

#include <algorithm>

#include "core/error.hpp"

namespace tandem::utf8 {
namespace {

struct Sequence {
  enum { kWhole, kCutShort, kInvalid } state;
  size_t size;
};

/// What is not whole is a maximal subpart, as Unicode defines it.
Sequence first_sequence(std::string_view bytes) {
  const auto* units = reinterpret_cast<const uint8_t*>(bytes.data());
  size_t size = 0;
  UChar32 code = 0;
  U8_NEXT(units, size, bytes.size(), code);  // NOLINT(bugprone-branch-clone)
  if (code >= 0) return {Sequence::kWhole, size};
  const bool cut = size == bytes.size() && U8_IS_LEAD(units[0]);
  return {cut ? Sequence::kCutShort : Sequence::kInvalid, size};
}

}  // namespace

void append(std::string& text, char32_t code) {
  char bytes[U8_MAX_LENGTH];
  size_t size = 0;
  U8_APPEND_UNSAFE(bytes, size, code);
  text.append(bytes, size);
}

size_t count_characters(std::string_view text) {
  return text.size() - std::count_if(text.begin(), text.end(), is_continuation);
}

bool is_space(char32_t code) { return u_isUWhiteSpace(static_cast<UChar32>(code)) != 0; }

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
