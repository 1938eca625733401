#include "text/tokenizer/unicode.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <span>
#include <vector>

#include "text/tokenizer/unicode_tables.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

using unicode_tables::CodeRange;
using unicode_tables::kInertUnderNfc;
using unicode_tables::kNewCharacters;

const CodeRange* find_range(std::span<const CodeRange> ranges, char32_t code) {
  if (code < ranges.front().first) return nullptr;
  const auto range = std::partition_point(ranges.begin(), ranges.end(),
                                          [&](const CodeRange& r) { return r.last < code; });
  return range != ranges.end() && range->first <= code ? &*range : nullptr;
}

bool is_ascii(std::string_view text) {
  return std::all_of(text.begin(), text.end(), [](char byte) { return (byte & 0x80) == 0; });
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Orders and composes decomposed text. utf8proc's own ordering is quadratic in a run of marks.
void append_composed(std::string& text, std::vector<int32_t>& codes) {
  const auto is_mark = [](int32_t code) { return combining_class(code) != 0; };
  for (auto run = codes.begin(); (run = std::find_if(run, codes.end(), is_mark)) != codes.end();) {
    const auto end = std::find_if_not(run, codes.end(), is_mark);
    std::stable_sort(run, end,
                     [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
    run = end;
  }
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  for (const int32_t code : codes) utf8::append(text, code);
  codes.clear();
}

}  // namespace

std::string to_nfc(std::string_view text) {
  if (is_ascii(text)) return std::string(text);
  std::string result;
  std::vector<int32_t> decomposed;
  utf8::for_each(text, [&](char32_t code) {
    if (find_range(kInertUnderNfc, code) != nullptr ||
        find_range(kNewCharacters, code) != nullptr) {
      append_composed(result, decomposed);
      return utf8::append(result, code);
    }
    int32_t parts[4];  // the longest canonical decomposition
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(code), parts, std::size(parts),
                                               UTF8PROC_DECOMPOSE, nullptr);
    decomposed.insert(decomposed.end(), parts, parts + count);
  });
  append_composed(result, decomposed);
  return result;
}

bool is_word_character(char32_t code) {
  // The two joiners, and the enclosed letters, which are symbols and yet alphabetic.
  static constexpr CodeRange kOthers[] = {{0x200C, 0x200D},
                                          {0x24B6, 0x24E9},
                                          {0x1F130, 0x1F149},
                                          {0x1F150, 0x1F169},
                                          {0x1F170, 0x1F189}};
  if (const CodeRange* range = find_range(kNewCharacters, code)) code = range->stand_in;
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || find_range(kOthers, code) != nullptr;
}

std::string with_old_characters(std::string_view text) {
  if (is_ascii(text)) return std::string(text);
  std::string result;
  utf8::for_each(text, [&](char32_t code) {
    const CodeRange* range = find_range(kNewCharacters, code);
    utf8::append(result, range != nullptr ? range->stand_in : code);
  });
  return result;
}

}  // namespace tandem
