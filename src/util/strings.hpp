#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

/// JSON's white space.
constexpr bool is_space(char byte) {
  return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/// Without the white space at either end.
std::string_view trimmed(std::string_view text);

/// Only ASCII letters change.
std::string lower_case(std::string text);

/// The parts of `list` that are not empty.
std::vector<std::string> entries_of(std::string_view list, char separator);

bool is_among(std::string_view word, std::initializer_list<std::string_view> words);

/// Such as "1 rank" or "2 ranks".
std::string counted(int64_t count, std::string_view noun);

/// A message of nlohmann's JSON parser, without its error code and its echo of the input, which
/// may be huge or not UTF-8.
std::string_view json_problem(std::string_view message);

inline constexpr uint64_t kMiB = uint64_t{1} << 20;

/// Such as "942 MiB" or "14.2 GiB".
std::string format_bytes(uint64_t bytes);

}  // namespace tandem
