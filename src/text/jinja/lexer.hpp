#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::jinja {

struct Token {
  enum class Kind : uint8_t {
    kText,
    kOpenPrint,  // {{
    kOpenTag,    // {%
    kClose,      // }} or %}
    kName,
    kString,
    kInteger,
    kFloat,
    kSymbol,
    kEnd,
  };

  Kind kind;
  std::string text;  // with escapes resolved and white space control applied
  int line;
};

/// Cuts valid UTF-8 into tokens as Jinja does with `trim_blocks` and `lstrip_blocks`.
/// The last is always kEnd.
std::vector<Token> tokenize(std::string_view source);

}  // namespace tandem::jinja
