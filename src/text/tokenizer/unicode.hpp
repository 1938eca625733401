#pragma once

#include <string>
#include <string_view>

// Unicode as Hugging Face's tokenizers see it. All text is valid UTF-8.

namespace tandem {

std::string to_nfc(std::string_view text);

/// Whether `\w` matches it.
bool is_word_character(char32_t code);

/// The tokenizers know Unicode 16, and PCRE2 may know only 14. This replaces each character added
/// since by an old one of the same category and length, to give the text that patterns should see.
std::string with_old_characters(std::string_view text);

}  // namespace tandem
