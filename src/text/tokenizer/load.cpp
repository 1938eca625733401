#include "text/tokenizer/load.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/error.hpp"
#include "text/tokenizer/bpe_files.hpp"
#include "util/files.hpp"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxFrameTokens = 1024;

/// Calls `parse` with the file's text, and gives its refusals a place and a remedy.
template <typename Parse>
auto parse_file(const fs::path& path, Parse&& parse) {
  std::string text = read_model_file(path, kMaxTableBytes);
  try {
    return parse(std::move(text));
  } catch (const Error& error) {
    const bool unsupported = std::string_view(error.what()).find("not supported") != text.npos;
    refuse("cannot use {}: {}; {}", path.string(), error.what(),
           unsupported ? "use a model with a plain byte-level BPE tokenizer" : "download it again");
  }
}

/// Numbers added tokens as the tokenizers library does, which heeds their order but not the ids
/// in the files: a token keeps its id from the vocabulary, or else takes the next one free.
class AddedTokenList {
 public:
  explicit AddedTokenList(const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), next_id_(static_cast<TokenId>(vocabulary.size())) {}

  /// Adds `token` unless its content is there already, and returns the one in the list.
  AddedToken& add(const AddedToken& token) {
    const auto [position, is_new] = positions_.try_emplace(token.content, tokens_.size());
    if (is_new) {
      const TokenId known = vocabulary_.find(token.content);
      tokens_.push_back(token);
      tokens_.back().id = known == kNoToken ? next_id_ : known;
      next_id_ = std::max(next_id_, tokens_.back().id + 1);
    }
    return tokens_[position->second];
  }

  /// Adds `token`, or gives its flags to the one that is there.
  void put(AddedToken token) {
    AddedToken& listed = add(token);
    token.id = listed.id;
    listed = std::move(token);
  }

  std::vector<AddedToken> take() { return std::move(tokens_); }

 private:
  const Vocabulary& vocabulary_;
  TokenId next_id_;
  std::vector<AddedToken> tokens_;
  std::unordered_map<std::string, size_t> positions_;
};

std::vector<AddedToken> added_tokens_of(const Json& in_file, const TokenizerConfig& config,
                                        const Vocabulary& vocabulary) {
  AddedTokenList list(vocabulary);
  const bool generic = config.tokenizer_class == TokenizerClass::kGeneric;
  if (in_file.is_given() && (generic || !config.lists_added_tokens)) {
    for (const Json& token : in_file.list()) list.put(AddedToken::from_json(token, false));
  }
  for (const AddedToken& token : config.added_tokens) {
    if (config.lists_added_tokens) {
      list.put(token);
    } else {
      list.add(token);
    }
  }

  const auto add_special = [&](const AddedToken& token) {
    if (config.tokenizer_class == TokenizerClass::kQwen2) {
      list.put({.content = token.content, .special = true});
    } else {
      list.add(token).special |= !generic;
    }
  };
  for (const auto& named : config.named_tokens) add_special(named.second);
  for (const AddedToken& token : config.extra_special_tokens) add_special(token);
  return list.take();
}

/// Calls `visit` with each step of a normaliser, post-processor or decoder, and its type.
template <typename Visit>
void for_each_step(const Json& step, std::string_view sequence_key, const Visit& visit) {
  if (!step.is_given()) return;
  const std::string type = step["type"].string();
  if (type != "Sequence") return visit(step, type);
  const Json steps = step[sequence_key];
  for (const Json& inner : steps.list()) for_each_step(inner, sequence_key, visit);
}

bool normalizes_to_nfc(const Json& normalizer) {
  bool nfc = false;
  for_each_step(normalizer, "normalizers", [&](const Json&, const std::string& type) {
    if (type != "NFC") refuse("the normalizer {} is not supported", type);
    nfc = true;
  });
  return nfc;
}

void add_template(const Json& processor, Tokenizer::Parts& parts) {
  std::vector<TokenId> sides[2];
  int texts = 0;
  const Json pieces = processor["single"];
  for (const Json& piece : pieces.list()) {
    if (piece["Sequence"].is_given()) {
      ++texts;
      continue;
    }
    const Json ids = processor["special_tokens"][piece["SpecialToken"]["id"].string()]["ids"];
    for (const Json& id : ids.list()) {
      sides[std::min(texts, 1)].push_back(static_cast<TokenId>(id.integer()));
    }
    if (parts.prefix.size() + sides[0].size() + sides[1].size() + parts.suffix.size() >
        kMaxFrameTokens) {
      refuse("a post-processor that adds over {} tokens is not supported", kMaxFrameTokens);
    }
  }
  if (texts != 1) refuse("a TemplateProcessing with {} copies of the text is not supported", texts);
  parts.prefix.insert(parts.prefix.begin(), sides[0].begin(), sides[0].end());
  parts.suffix.insert(parts.suffix.end(), sides[1].begin(), sides[1].end());
}

Tokenizer::Parts parts_of_class(Bpe bpe, const TokenizerConfig& config) {
  const bool qwen2 = config.tokenizer_class == TokenizerClass::kQwen2;
  const bool prefix_space = config.settings["add_prefix_space"].truthy();
  const bool marks = config.model_type.starts_with("qwen3_5");
  return {std::move(bpe),
          qwen2 ? PreTokenizer::qwen2(prefix_space, marks) : PreTokenizer::gpt2(prefix_space),
          qwen2};
}

Tokenizer::Parts parts_of_file(Bpe bpe, const Json& settings) {
  const Json model = settings["model"];
  const Json unknown = model["unk_token"];
  bpe.set_options({model["ignore_merges"].truthy(),
                   unknown.is_given() ? bpe.vocabulary().find(unknown.string()) : kNoToken,
                   model["fuse_unk"].truthy()});
  const bool nfc = normalizes_to_nfc(settings["normalizer"]);
  Tokenizer::Parts parts{std::move(bpe), PreTokenizer(settings["pre_tokenizer"]), nfc};
  for_each_step(settings["decoder"], "decoders", [](const Json&, const std::string& type) {
    if (type != "ByteLevel") refuse("the decoder {} is not supported", type);
  });
  return parts;
}

Tokenizer::Parts from_tokenizer_json(std::string text, const TokenizerConfig& config) {
  TokenizerJson file = parse_tokenizer_json(std::move(text));
  const bool has_own_splits = file.settings["pre_tokenizer"].is_given() ||
                              config.tokenizer_class == TokenizerClass::kGeneric;
  Tokenizer::Parts parts = has_own_splits ? parts_of_file(std::move(file.bpe), file.settings)
                                          : parts_of_class(std::move(file.bpe), config);
  parts.added_tokens =
      added_tokens_of(file.settings["added_tokens"], config, parts.bpe.vocabulary());
  for_each_step(file.settings["post_processor"], "processors",
                [&](const Json& processor, const std::string& type) {
                  if (type == "TemplateProcessing") return add_template(processor, parts);
                  if (type != "ByteLevel") refuse("the post-processor {} is not supported", type);
                });
  return parts;
}

/// Empty if the config names no such token.
std::vector<TokenId> id_of(std::string_view name, const TokenizerConfig& config,
                           const Tokenizer::Parts& parts) {
  for (const AddedToken& token : parts.added_tokens) {
    if (token.content == config.named_token(name)) return {token.id};
  }
  return {};
}

Tokenizer::Parts from_vocab_and_merges(const fs::path& folder, const TokenizerConfig& config) {
  if (config.tokenizer_class == TokenizerClass::kGeneric) {
    refuse(
        "{} has no tokenizer.json, and vocab.json is supported only for Qwen2Tokenizer and "
        "GPT2Tokenizer; save a tokenizer.json there with transformers",
        folder.string());
  }
  Vocabulary vocabulary = parse_file(folder / "vocab.json", parse_vocab_json);
  Bpe bpe = parse_file(folder / "merges.txt", [&](const std::string& text) {
    return parse_merges_txt(text, std::move(vocabulary));
  });
  Tokenizer::Parts parts = parts_of_class(std::move(bpe), config);
  parts.added_tokens = added_tokens_of({}, config, parts.bpe.vocabulary());
  if (config.settings["add_eos_token"].truthy()) parts.suffix = id_of("eos_token", config, parts);
  return parts;
}

Tokenizer::Parts load_parts(const fs::path& folder, const TokenizerConfig& config) {
  if (is_present(folder / "tokenizer.json")) {
    return parse_file(folder / "tokenizer.json", [&](std::string text) {
      return from_tokenizer_json(std::move(text), config);
    });
  }
  if (is_present(folder / "vocab.json")) return from_vocab_and_merges(folder, config);
  if (is_present(folder / "tokenizer.model")) {
    refuse(
        "{} is a SentencePiece or tiktoken model, which is not supported; use a model with a "
        "byte-level BPE tokenizer.json",
        (folder / "tokenizer.model").string());
  }
  refuse("{} has no tokenizer.json; download it, or give the prompt as token ids", folder.string());
}

}  // namespace

bool has_tokenizer_files(const fs::path& folder) {
  return is_present(folder / "tokenizer.json") || is_present(folder / "vocab.json") ||
         is_present(folder / "tokenizer.model");
}

Tokenizer load_tokenizer(const fs::path& folder, const TokenizerConfig& config) {
  Tokenizer::Parts parts = load_parts(folder, config);
  // DeepSeek's models were trained with a BOS that only this setting asks for.
  if (parts.prefix.empty() && config.settings["add_bos_token"].truthy()) {
    parts.prefix = id_of("bos_token", config, parts);
  }
  parts.split_special_tokens = config.settings["split_special_tokens"].truthy();
  return Tokenizer(std::move(parts));
}

}  // namespace tandem
