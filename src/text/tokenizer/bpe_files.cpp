#include "text/tokenizer/bpe_files.hpp"

#include <simdjson.h>

#include <algorithm>

#include "core/error.hpp"
#include "util/files.hpp"

namespace tandem {
namespace {

namespace dom = simdjson::dom;

template <typename Type, typename Element>
Type as(const Element& element, std::string_view what) {
  Type value{};
  if (element.get(value) != simdjson::SUCCESS) refuse("{} is missing or malformed", what);
  return value;
}

dom::element parse(dom::parser& parser, std::string& text) {
  if (text.starts_with("version https://git-lfs")) {
    refuse("it is a Git LFS pointer, which `git lfs pull` replaces with the real file");
  }
  text.reserve(text.size() + simdjson::SIMDJSON_PADDING);
  dom::element root;
  simdjson::error_code error = parser.allocate(text.size(), kMaxJsonNesting + 1);
  if (!error) error = parser.parse(text).get(root);
  if (error == simdjson::DEPTH_ERROR) refuse("values nest more than {} deep", kMaxJsonNesting);
  if (error) refuse("it is not valid JSON ({})", simdjson::error_message(error));
  return root;
}

/// Copies all but the two big tables.
Json settings_of(dom::element element) {
  switch (element.type()) {
    case dom::element_type::OBJECT: {
      jinja::Dict entries;
      for (const dom::key_value_pair field : as<dom::object>(element, "an object")) {
        if (field.key == "vocab" || field.key == "merges") continue;
        entries.set(field.key, settings_of(field.value));
      }
      return Json(std::move(entries));
    }
    case dom::element_type::ARRAY: {
      jinja::List items;
      for (const dom::element item : as<dom::array>(element, "an array")) {
        items.push_back(settings_of(item));
      }
      return Json(std::move(items));
    }
    case dom::element_type::STRING:
      return Json(as<std::string_view>(element, "a string"));
    case dom::element_type::INT64:
      return Json(as<int64_t>(element, "an integer"));
    case dom::element_type::BOOL:
      return Json(as<bool>(element, "a boolean"));
    case dom::element_type::NULL_VALUE:
      return Json::none();
    default:
      return Json(as<double>(element, "a number"));
  }
}

/// size() saturates at 2^24 - 1, and the tables are sized by it.
template <typename Container>
size_t exact_size(const Container& container) {
  if (container.size() >= 0xFFFFFF) refuse("16 million tokens or merges are not supported");
  return container.size();
}

Vocabulary read_vocabulary(dom::object tokens) {
  Vocabulary vocabulary(exact_size(tokens));
  for (const dom::key_value_pair token : tokens) {
    vocabulary.add(token.key, as<int64_t>(token.value, "a token's id"));
  }
  return vocabulary;
}

void require_byte_level_bpe(const Json& model) {
  if (const Json type = model["type"]; type.is_given() && type.string() != "BPE") {
    refuse("the {}{} model is not supported", type.string(),
           type.string() == "Unigram" ? " (SentencePiece)" : "");
  }
  if (model["byte_fallback"].truthy()) refuse("byte_fallback (SentencePiece) is not supported");
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (model[option].truthy()) refuse("the BPE option {} is not supported", option);
  }
}

}  // namespace

TokenizerJson parse_tokenizer_json(std::string text) {
  dom::parser parser;
  const dom::element root = parse(parser, text);
  const auto model = as<dom::object>(root["model"], "\"model\"");
  Json settings = settings_of(root);
  require_byte_level_bpe(settings["model"]);

  const auto merges = as<dom::array>(model["merges"], "\"merges\"");
  Bpe bpe(read_vocabulary(as<dom::object>(model["vocab"], "\"vocab\"")), exact_size(merges));
  for (const dom::element merge : merges) {
    if (merge.is_string()) {
      bpe.add_merge(as<std::string_view>(merge, "a merge"));
    } else {
      bpe.add_merge(as<std::string_view>(merge.at(0), "a merge"),
                    as<std::string_view>(merge.at(1), "a merge"));
    }
  }
  return {std::move(bpe), std::move(settings)};
}

Vocabulary parse_vocab_json(std::string text) {
  dom::parser parser;
  return read_vocabulary(as<dom::object>(parse(parser, text), "the vocabulary"));
}

Bpe parse_merges_txt(std::string_view text, Vocabulary vocabulary) {
  Bpe bpe(std::move(vocabulary), std::count(text.begin(), text.end(), '\n') + 1);
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    // Real merges may begin with '#' too.
    if (!line.empty() && !line.starts_with("#version")) bpe.add_merge(line);
  }
  return bpe;
}

}  // namespace tandem
