#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

namespace tandem::grammar {

/// How the answer holds the text that a regex matches.
enum class Spelling {
  kPlain,
  kJsonString,  ///< between quotes, and escaped
  kXmlValue,    ///< up to a closing tag, so no class of characters yields '<'
};

inline constexpr int64_t kUnbounded = std::numeric_limits<int32_t>::max();
/// Beyond this count of characters, XGrammar is slow unless it is helped.
inline constexpr int64_t kLongestUnrolled = 16;

struct Lengths {
  int64_t least = 0;
  int64_t most = kUnbounded;
};

/// An ECMAScript or Python regex, as one that XGrammar reads as meant. Left to itself it lets `.`
/// match a line break, ignores inner anchors, and puts bare quotes in JSON strings.
std::string whole_match(std::string_view regex);

/// The same for a schema's `pattern`, which may match a part, in a string of so many characters.
/// With no anchor at all it must match the whole, or the model could write on and never match.
std::string string_matching(std::string_view pattern, Lengths lengths, Spelling spelling);

/// A result of either, as the body of a rule.
std::string as_ebnf(std::string_view regex);

}  // namespace tandem::grammar
