#pragma once

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <utility>

#include "tandem/error.hpp"
#include "tests/support/files.hpp"

namespace tandem::fuzz {

/// Each target defines this: whether its parser takes `input` or refuses it. Both are correct.
bool accepts(std::string_view input);

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

/// False if `parse` refuses. Any other exception ends the program.
template <typename Parse>
bool passes(const Parse& parse) {
  try {
    parse();
    return true;
  } catch (const Error& error) {
    require(error.kind() == ErrorKind::kInput, "bad input is refused as bad input");
    return false;
  }
}

/// An input that stands for two files has a line of "---" between them.
inline std::pair<std::string_view, std::string_view> two_parts(std::string_view input,
                                                               std::string_view second_if_absent) {
  constexpr std::string_view kRule = "\n---\n";
  const size_t rule = input.find(kRule);
  if (rule == std::string_view::npos) return {input, second_if_absent};
  return {input.substr(0, rule), input.substr(rule + kRule.size())};
}

/// Puts a file in the process's one scratch folder.
inline std::filesystem::path as_file(const char* name, std::string_view contents) {
  static const test::TempFolder folder;
  std::filesystem::remove(folder.path() / name);  // ext4 flushes a file that is overwritten
  return folder.write(name, contents);
}

}  // namespace tandem::fuzz
