#include "grammar/regex.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <vector>

#include "core/error.hpp"
#include "util/utf8.hpp"

namespace tandem::grammar {
namespace {

constexpr char32_t kLastCharacter = 0x10FFFF;
constexpr int kMaxGroupDepth = 64;

/// Ranges, both ends included.
using Characters = std::vector<std::pair<char32_t, char32_t>>;

const Characters kEscapedInJson = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};

/// In order, and without surrogates.
Characters all_but(Characters set) {
  set.emplace_back(0xD800, 0xDFFF);
  std::sort(set.begin(), set.end());
  Characters rest;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) rest.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) rest.emplace_back(next, kLastCharacter);
  return rest;
}

Characters without(const Characters& set, const Characters& dropped) {
  Characters outside = all_but(set);
  outside.insert(outside.end(), dropped.begin(), dropped.end());
  return all_but(std::move(outside));
}

bool is_single(const Characters& set) { return set.size() == 1 && set[0].first == set[0].second; }

std::string literal(char32_t code) {
  if (code < 0x7F && std::isalnum(static_cast<int>(code)) == 0) {
    return fmt::format("\\u{:04x}", uint32_t{code});
  }
  std::string text;
  utf8::append(text, code);
  return text;
}

/// XGrammar takes the escapes out again. So a '^' must not come first, and the highest range does,
/// as a digit after a control character would join its escape.
std::string class_text(const Characters& given, bool counted = false) {
  if (is_single(given)) return literal(given[0].first);
  // It has faster ways with a negated class.
  const bool negated =
      (counted || given.back().second == kLastCharacter) && !all_but(given).empty();
  const Characters set = negated ? all_but(given) : given;
  std::string text = negated ? "[^" : "[";
  if (!negated && set.back().first == '^')
    text += literal(set.size() > 1 ? set[0].first : set[0].second);
  for (auto range = set.rbegin(); range != set.rend(); ++range) {
    text += literal(range->first);
    if (range->second > range->first) text += "-" + literal(range->second);
  }
  return text + "]";
}

std::string in_json_string(const Characters& set) {
  const Characters bare = without(set, kEscapedInJson);
  Characters letters;
  for (const auto& [code, letter] :
       Characters{{'"', '"'}, {'\\', '\\'}, {'\n', 'n'}, {'\r', 'r'}, {'\t', 't'}}) {
    if (without({{code, code}}, set).empty()) letters.emplace_back(letter, letter);
  }
  if (letters.empty()) {
    return bare.empty() ? fmt::format("({}u{:04x})", literal('\\'), uint32_t{set[0].first})
                        : class_text(bare);
  }
  return fmt::format("({}{}{})", bare.empty() ? "" : class_text(bare) + "|", literal('\\'),
                     class_text(letters));
}

/// An atom and its quantifier.
struct Term {
  std::string atom;
  Lengths atom_lengths{1, 1};
  Lengths times{1, 1};
  /// If any, the characters that `atom` yields where it is counted. XGrammar counts nothing fast
  /// but a class, so in JSON those that need an escape are left out.
  Characters counted_set;

  Lengths lengths() const {
    return {std::min(atom_lengths.least * times.least, kUnbounded),
            std::min(atom_lengths.most * times.most, kUnbounded)};
  }
  std::string text() const {
    if (times.most == 0) return "";
    if (times.least == 1 && times.most == 1) return atom;
    const bool long_count = times.most < kUnbounded && times.most > kLongestUnrolled;
    const std::string counted = counted_set.empty() ? atom : class_text(counted_set, long_count);
    if (times.most < kUnbounded)
      return fmt::format("{}{{{},{}}}", counted, times.least, times.most);
    return (times.least > 0 ? fmt::format("{}{{{}}}", counted, times.least) : "") + atom + "*";
  }
};

struct Branch {
  std::vector<Term> terms;
  bool at_start = false;
  bool at_end = false;

  Lengths lengths() const {
    Lengths sum{0, 0};
    for (const Term& term : terms) {
      sum = {std::min(sum.least + term.lengths().least, kUnbounded),
             std::min(sum.most + term.lengths().most, kUnbounded)};
    }
    return sum;
  }
};

Term group_of(const std::vector<Branch>& branches) {
  Term group{"(", {kUnbounded, 0}};
  for (const Branch& branch : branches) {
    if (&branch != branches.data()) group.atom += '|';
    for (const Term& term : branch.terms) group.atom += term.text();
    group.atom_lengths = {std::min(group.atom_lengths.least, branch.lengths().least),
                          std::max(group.atom_lengths.most, branch.lengths().most)};
  }
  group.atom += ')';
  return group;
}

class RegexReader {
 public:
  RegexReader(std::string_view regex, Spelling spelling, const char* name)
      : regex_(regex), rest_(regex), spelling_(spelling), name_(name) {}

  std::vector<Branch> read() {
    std::vector<Branch> all = branches(0);
    if (!rest_.empty()) complain("a ')' with no '('");
    return all;
  }

  Term any_text() const {
    Term term = spelled(all_but({}));
    term.times = {};
    return term;
  }

 private:
  [[noreturn]] void complain(std::string_view what) const {
    refuse("the {} has {} near character {}; correct it, or leave that out", name_, what,
           utf8::count_characters(regex_.substr(0, regex_.size() - rest_.size())));
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t next() {
    if (rest_.empty()) complain("an unfinished class or escape");
    const utf8::Character character = utf8::front(rest_);
    rest_.remove_prefix(character.size);
    return character.code;
  }

  std::optional<int64_t> number(size_t most_digits, int base) {
    uint32_t value = 0;
    const std::string_view digits = rest_.substr(0, most_digits);
    const char* end =
        std::from_chars(digits.data(), digits.data() + digits.size(), value, base).ptr;
    rest_.remove_prefix(end - digits.data());
    return end == digits.data() ? std::nullopt : std::optional<int64_t>(value);
  }

  Term spelled(const Characters& given) const {
    Characters set = without(given, {});
    if (spelling_ == Spelling::kXmlValue && !is_single(set)) set = without(set, {{'<', '<'}});
    if (set.empty()) complain("a class with no character");
    if (spelling_ != Spelling::kJsonString) return {class_text(set)};
    return {.atom = in_json_string(set), .counted_set = without(set, kEscapedInJson)};
  }

  /// After the backslash. Dialects differ beyond ASCII, so `\s` and `\W` go there only if
  /// `negated`.
  Characters escape(bool negated) {
    const Characters digits{{'0', '9'}};
    Characters word{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    const Characters spaces{{9, 13},          {28, 32},         {0x85, 0x85},     {0xA0, 0xA0},
                            {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F},
                            {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    char32_t code = next();
    if (code == 'd' || code == 'D') return code == 'd' ? digits : all_but(digits);
    if (code == 'w') return word;
    if (code == 'W') return negated ? all_but(word) : without({{0, 0x7F}}, word);
    if (code == 's') return negated ? spaces : Characters{{9, 13}, {' ', ' '}};
    if (code == 'S') return all_but(spaces);
    if (code == 'x' || code == 'u' || code == 'U') {
      const bool braced = take("{");
      const auto value = number(braced || code == 'U' ? 8 : code == 'x' ? 2 : 4, 16);
      if (!value || *value > kLastCharacter || (braced && !take("}"))) complain("a wrong escape");
      code = static_cast<char32_t>(*value);
    } else if (const size_t at = std::u32string_view(U"tnvfr").find(code);
               at != std::string::npos) {
      code = static_cast<char32_t>('\t' + at);
    } else if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) {
      complain(fmt::format("\\{}, which cannot be enforced,", static_cast<char>(code)));
    }
    return {{code, code}};
  }

  Characters member(bool negated) {
    const char32_t code = next();
    return code == '\\' ? escape(negated) : Characters{{code, code}};
  }

  Characters bracketed() {
    const bool negated = take("^");
    Characters set;
    while (!take("]")) {
      Characters one = member(negated);
      if (is_single(one) && !rest_.starts_with("-]") && take("-")) {
        const Characters last = member(negated);
        if (!is_single(last) || last[0].first < one[0].first) complain("a wrong range");
        one[0].second = last[0].first;
      }
      set.insert(set.end(), one.begin(), one.end());
    }
    return negated ? all_but(set) : set;
  }

  Term group(int depth) {
    if (depth > kMaxGroupDepth) complain(fmt::format("groups over {} deep", kMaxGroupDepth));
    const bool looks_behind = rest_.starts_with("?<=") || rest_.starts_with("?<!");
    if (!looks_behind && (take("?<") || take("?P<"))) {
      while (next() != '>') {
      }
    } else if (!take("?:") && take("?")) {
      complain("a lookaround or a flag, which cannot be enforced,");
    }
    Term term = group_of(branches(depth));
    if (!take(")")) complain("a '(' with no ')'");
    return term;
  }

  /// A brace that begins no count is a character.
  std::optional<Lengths> quantifier() {
    if (take("*")) return Lengths{0, kUnbounded};
    if (take("+")) return Lengths{1, kUnbounded};
    if (take("?")) return Lengths{0, 1};
    const std::string_view before = rest_;
    if (!take("{")) return std::nullopt;
    const std::optional<int64_t> least = number(9, 10);
    const std::optional<int64_t> most = take(",") ? number(9, 10) : least;
    if ((!least && !most) || !take("}")) {
      rest_ = before;
      return std::nullopt;
    }
    if (least.value_or(0) > most.value_or(kUnbounded)) complain("a count that runs backwards");
    return Lengths{least.value_or(0), most.value_or(kUnbounded)};
  }

  Term term(int depth) {
    if (quantifier()) complain("a quantifier with nothing to repeat");
    Term term = take("(")   ? group(depth + 1)
                : take("[") ? spelled(bracketed())
                : take(".") ? spelled(all_but({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}))
                            : spelled(member(false));
    if (const std::optional<Lengths> times = quantifier()) {
      term.times = *times;
      take("?");  // a lazy one matches the same texts
    }
    return term;
  }

  std::vector<Branch> branches(int depth) {
    std::vector<Branch> all(1);
    while (!rest_.empty() && !rest_.starts_with(')')) {
      Branch& branch = all.back();
      if (take("|")) {
        all.emplace_back();
      } else if (take("^") || take("\\A")) {
        if (depth > 0 || !branch.terms.empty()) complain("an anchor that is not at an end");
        branch.at_start = true;
      } else if (take("$") || take("\\Z") || take("\\z")) {
        branch.at_end = true;
      } else {
        branch.terms.push_back(term(depth));
      }
      if (all.back().at_end && (depth > 0 || !(rest_.empty() || rest_.starts_with('|')))) {
        complain("an anchor that is not at an end");
      }
    }
    return all;
  }

  std::string_view regex_;
  std::string_view rest_;
  Spelling spelling_;
  const char* name_;
};

/// Narrows the last repeated character as far as it takes. False if that is not enough.
bool fit(Branch& branch, Lengths wanted) {
  const auto fits = [&] {
    return branch.lengths().least >= wanted.least && branch.lengths().most <= wanted.most;
  };
  const auto found = std::find_if(branch.terms.rbegin(), branch.terms.rend(), [](const Term& term) {
    return term.atom_lengths.least == 1 && term.atom_lengths.most == 1 &&
           term.times.least < term.times.most;
  });
  if (fits() || found == branch.terms.rend()) return fits();
  Lengths times = std::exchange(found->times, {0, 0});
  const Lengths others = branch.lengths();
  times.least = std::max(times.least, wanted.least - others.least);
  if (wanted.most < kUnbounded) times.most = std::min(times.most, wanted.most - others.most);
  found->times = times;
  return times.least <= times.most && fits();
}

}  // namespace

std::string whole_match(std::string_view regex) {
  return group_of(RegexReader(regex, Spelling::kPlain, "regex").read()).atom;
}

std::string string_matching(std::string_view pattern, Lengths lengths, Spelling spelling) {
  RegexReader reader(pattern, spelling, "schema's pattern");
  std::vector<Branch> branches = reader.read();
  for (Branch& branch : branches) {
    if (pattern.empty() || branch.at_start != branch.at_end) {
      branch.terms.insert(branch.at_end ? branch.terms.begin() : branch.terms.end(),
                          reader.any_text());
    }
    if (fit(branch, lengths)) continue;
    refuse(
        "the schema's minLength and maxLength cannot be enforced beside this pattern or format; "
        "put the lengths in a pattern, or leave them out");
  }
  const std::string group = group_of(branches).atom;
  return branches.size() == 1 && group != "()" ? group.substr(1, group.size() - 2) : group;
}

std::string as_ebnf(std::string_view regex) {
  std::string ebnf;
  while (!regex.empty()) {
    const char first = regex[0];
    const bool is_operator = std::string_view("[{(|)*").find(first) != std::string_view::npos;
    const size_t size = first == '['    ? regex.find(']') + 1
                        : first == '{'  ? regex.find('}') + 1
                        : first == '\\' ? sizeof R"(\u0000)" - 1
                                        : utf8::front(regex).size;
    const bool ends_empty_branch =
        (first == '|' || first == ')') && (ebnf.ends_with('|') || ebnf.ends_with('('));
    if (ends_empty_branch) ebnf += R"("")";
    ebnf += is_operator ? std::string(regex.substr(0, size))
                        : fmt::format(R"("{}")", regex.substr(0, size));
    regex.remove_prefix(size);
  }
  return ebnf;
}

}  // namespace tandem::grammar
