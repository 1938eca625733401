#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/jinja/value.hpp"

// Python's string methods, over valid UTF-8. A negative limit is no limit.

namespace tandem::jinja {

enum class Ends : uint8_t { kFront, kBack, kBoth };
enum class LetterCase : uint8_t {
  kLower,
  kUpper,
  kCapitalized,
  kTitle,      // str.title: a word is a run of letters
  kWordTitle,  // Jinja's filter: a word follows white space, a hyphen or an opening bracket
};

bool is_python_space(char32_t code);

/// Strips any of `characters`, or white space if that is None.
std::string_view strip(std::string_view text, const Value& characters, Ends ends);

/// str.split, or str.rsplit from Ends::kBack. A `separator` of None splits at white space.
List split(std::string_view text, const Value& separator, int64_t limit, Ends from);
List split_lines(std::string_view text);

/// Like std::string_view::find, but in linear time.
size_t find_text(std::string_view text, std::string_view part);
size_t count_text(std::string_view text, std::string_view part);

std::string replace(std::string_view text, std::string_view old, std::string_view replacement,
                    int64_t limit = -1);
std::string join(const List& items, std::string_view separator);
std::string repeat(std::string_view text, int64_t count);
std::string change_case(std::string_view text, LetterCase letter_case);

}  // namespace tandem::jinja
