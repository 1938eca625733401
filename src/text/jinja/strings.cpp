#include "text/jinja/strings.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "core/error.hpp"
#include "text/jinja/printing.hpp"
#include "util/utf8.hpp"

namespace tandem::jinja {
namespace {

std::string reversed(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const utf8::Character last = utf8::back(text);
    utf8::append(result, last.code);
    text.remove_suffix(last.size);
  }
  return result;
}

void add_part(List& parts, std::string_view part) {
  require_fits(parts.size() * kItemBytes);
  parts.emplace_back(part);
}

List split_at_space(std::string_view text, int64_t limit) {
  List parts;
  while (!(text = utf8::trim_front(text, is_python_space)).empty()) {
    const auto in_word = [&](char32_t code) { return limit == 0 || !is_python_space(code); };
    const std::string_view rest = utf8::trim_front(text, in_word);
    add_part(parts, text.substr(0, text.size() - rest.size()));
    text = rest;
    if (limit > 0) --limit;
  }
  return parts;
}

bool is_cased(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

bool takes_capital(LetterCase letter_case, bool is_first, char32_t previous) {
  switch (letter_case) {
    case LetterCase::kLower:
      return false;
    case LetterCase::kUpper:
      return true;
    case LetterCase::kCapitalized:
      return is_first;
    case LetterCase::kTitle:
      return !is_cased(previous);
    default:
      return is_python_space(previous) ||
             std::u32string_view(U"-({[<").find(previous) != std::string_view::npos;
  }
}

}  // namespace

bool is_python_space(char32_t code) {
  return utf8::is_space(code) || (code >= 0x1C && code <= 0x1F);
}

std::string_view strip(std::string_view text, const Value& characters, Ends ends) {
  std::unordered_set<char32_t> listed;
  if (!characters.is_none()) {
    utf8::for_each(characters.string(), [&](char32_t code) { listed.insert(code); });
  }
  const auto drop = [&](char32_t code) {
    return characters.is_none() ? is_python_space(code) : listed.contains(code);
  };
  if (ends != Ends::kBack) text = utf8::trim_front(text, drop);
  return ends == Ends::kFront ? text : utf8::trim_back(text, drop);
}

List split(std::string_view text, const Value& separator, int64_t limit, Ends from) {
  if (from == Ends::kBack) {
    const Value mirrored = separator.is_none() ? separator : Value(reversed(separator.string()));
    List parts = split(reversed(text), mirrored, limit, Ends::kFront);
    for (Value& part : parts) part = Value(reversed(part.string()));
    std::reverse(parts.begin(), parts.end());
    return parts;
  }
  if (separator.is_none()) return split_at_space(text, limit);
  const std::string& mark = separator.string();
  if (mark.empty()) refuse("cannot split at an empty separator");
  List parts;
  for (size_t at = 0; limit != 0 && (at = find_text(text, mark)) != std::string_view::npos;) {
    add_part(parts, text.substr(0, at));
    text.remove_prefix(at + mark.size());
    if (limit > 0) --limit;
  }
  add_part(parts, text);
  return parts;
}

List split_lines(std::string_view text) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
  List lines;
  while (!text.empty()) {
    const std::string_view rest = utf8::trim_front(
        text, [&](char32_t code) { return kBreaks.find(code) == std::string_view::npos; });
    add_part(lines, text.substr(0, text.size() - rest.size()));
    if (rest.empty()) break;
    text = rest.substr(rest.starts_with("\r\n") ? 2 : utf8::front(rest).size);
  }
  return lines;
}

size_t find_text(std::string_view text, std::string_view part) {
  if (part.empty()) return 0;
  if (text.empty()) return std::string_view::npos;
  const void* found = memmem(text.data(), text.size(), part.data(), part.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

size_t count_text(std::string_view text, std::string_view part) {
  if (part.empty()) return utf8::count_characters(text) + 1;
  size_t count = 0;
  for (size_t at = 0; (at = find_text(text, part)) != std::string_view::npos; ++count) {
    text.remove_prefix(at + part.size());
  }
  return count;
}

std::string replace(std::string_view text, std::string_view old, std::string_view replacement,
                    int64_t limit) {
  std::string result;
  for (size_t at = 0; limit != 0 && (at = find_text(text, old)) != std::string_view::npos;) {
    result.append(text.substr(0, at)).append(replacement);
    require_fits(result.size());
    text.remove_prefix(at + old.size());
    if (limit > 0) --limit;
    if (old.empty()) {  // it matches between every two characters
      if (text.empty()) break;
      const size_t size = utf8::front(text).size;
      result += text.substr(0, size);
      text.remove_prefix(size);
    }
  }
  return result.append(text);
}

std::string join(const List& items, std::string_view separator) {
  std::string result;
  for (const Value& item : items) {
    if (&item != items.data()) result += separator;
    result += to_text(item);
    require_fits(result.size());
  }
  return result;
}

std::string repeat(std::string_view text, int64_t count) {
  std::string result;
  if (text.empty() || count <= 0) return result;
  require_fits(count);
  require_fits(count * text.size());
  result.reserve(count * text.size());
  while (count-- > 0) result += text;
  return result;
}

std::string change_case(std::string_view text, LetterCase letter_case) {
  std::string result;
  char32_t previous = ' ';
  while (!text.empty()) {
    const auto [code, size] = utf8::front(text);
    text.remove_prefix(size);
    const bool capital = takes_capital(letter_case, result.empty(), previous);
    const bool ends_word = text.empty() || !is_cased(utf8::front(text).code);
    // The common mappings that are not one to one come first.
    if (capital && code == U'ß') {
      result += letter_case == LetterCase::kUpper ? "SS" : "Ss";
    } else if (!capital && code == U'İ') {
      result += "i\u0307";
    } else if (!capital && code == U'Σ' && is_cased(previous) && ends_word) {
      result += "ς";
    } else {
      const auto convert = capital ? utf8proc_toupper : utf8proc_tolower;
      utf8::append(result, convert(static_cast<int32_t>(code)));
    }
    previous = code;
  }
  return result;
}

}  // namespace tandem::jinja
