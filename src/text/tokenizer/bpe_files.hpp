#pragma once

#include <string>

#include "text/json.hpp"
#include "text/tokenizer/bpe.hpp"

// The large files, read with simdjson straight into flat tables. Refusals give the cause alone:
// the caller adds the file and the remedy.

namespace tandem {

struct TokenizerJson {
  Bpe bpe;
  Json settings;  // everything but the vocabulary and the merges
};

TokenizerJson parse_tokenizer_json(std::string text);
Vocabulary parse_vocab_json(std::string text);
Bpe parse_merges_txt(std::string_view text, Vocabulary vocabulary);

}  // namespace tandem
