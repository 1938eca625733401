#include "text/tokenizer_config.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "core/error.hpp"

namespace tandem {
namespace {

using jinja::Dict;

// In the order in which transformers gives ids to those that the vocabulary lacks.
constexpr std::string_view kStandardNames[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                               "pad_token", "cls_token", "mask_token"};

Json overlaid(const Json& base, const Json& overrides) {
  Dict entries = base.is_dict() ? base.dict() : Dict();
  if (overrides.is_dict()) {
    for (const auto& [key, value] : overrides.dict()) entries.set(key, value);
  }
  return Json(std::move(entries));
}

std::string model_type_in(const std::filesystem::path& folder) try {
  return read_json_object(folder / "config.json")["model_type"].string();
} catch (const Error&) {  // the model's loader judges that file
  return "";
}

TokenizerClass class_of(const Json& settings, const std::string& model_type,
                        const std::filesystem::path& folder) {
  const auto starts_with = [](const Json& name, std::string_view prefix) {
    return name.is_string() && name.string().starts_with(prefix);
  };
  if (starts_with(settings["tokenizer_class"], "Qwen2Tokenizer")) return TokenizerClass::kQwen2;
  if (starts_with(settings["tokenizer_class"], "GPT2Tokenizer")) return TokenizerClass::kGpt2;
  std::error_code ignored;
  if (std::filesystem::exists(folder / "tokenizer.json", ignored)) return TokenizerClass::kGeneric;
  return model_type.starts_with("qwen") ? TokenizerClass::kQwen2 : TokenizerClass::kGeneric;
}

Json default_tokens(TokenizerClass tokenizer_class) {
  if (tokenizer_class == TokenizerClass::kGeneric) return {};
  Dict tokens;
  const char* third = tokenizer_class == TokenizerClass::kGpt2 ? "bos_token" : "pad_token";
  for (const char* name : {"eos_token", "unk_token", third})
    tokens.set(name, Json("<|endoftext|>"));
  return Json(std::move(tokens));
}

std::vector<std::pair<std::string, AddedToken>> named_tokens_of(const Json& settings) {
  std::vector<std::pair<std::string, AddedToken>> tokens;
  for (const std::string_view name : kStandardNames) {
    if (settings[name].truthy()) {
      tokens.emplace_back(name, AddedToken::from_json(settings[name], true));
    }
  }
  const auto is_standard = [](std::string_view name) {
    return std::count(std::begin(kStandardNames), std::end(kStandardNames), name) != 0;
  };
  for (const auto& [key, value] : settings.dict()) {
    if (key.string().ends_with("_token") && !is_standard(key.string()) && value.is_string() &&
        value.truthy()) {
      tokens.emplace_back(key.string(), AddedToken::from_json(value, true));
    }
  }
  return tokens;
}

std::vector<AddedToken> extra_tokens_of(const Json& settings) {
  Json listed = settings["extra_special_tokens"];
  if (!listed.truthy()) listed = settings["additional_special_tokens"];
  std::vector<AddedToken> tokens;
  if (listed.is_list()) {
    for (const Json& token : listed.list()) tokens.push_back(AddedToken::from_json(token, true));
  }
  return tokens;
}

}  // namespace

TokenizerConfig::TokenizerConfig(const std::filesystem::path& folder)
    : settings(read_json_object(folder / "tokenizer_config.json")),
      model_type(model_type_in(folder)),
      tokenizer_class(class_of(settings, model_type, folder)) {
  const Json decoder = settings["added_tokens_decoder"];
  lists_added_tokens = decoder.is_given();
  Json ids_by_content;
  if (!lists_added_tokens) {
    settings = overlaid(settings, read_json_object(folder / "special_tokens_map.json"));
    ids_by_content = read_json_object(folder / "added_tokens.json");
  }
  try {
    settings = overlaid(default_tokens(tokenizer_class), settings);
    settings = overlaid(settings, settings["extra_special_tokens"]);  // a list, or more names
    named_tokens = named_tokens_of(settings);
    extra_special_tokens = extra_tokens_of(settings);

    std::map<int64_t, AddedToken> by_id;
    if (lists_added_tokens) {
      for (const auto& [id, token] : decoder.dict()) {
        by_id[std::strtoll(id.string().c_str(), nullptr, 10)] = AddedToken::from_json(token, false);
      }
    } else if (ids_by_content.is_given()) {
      for (const auto& [content, id] : ids_by_content.dict()) {
        by_id[id.integer()] = AddedToken::from_json(content, false);
      }
    }
    for (auto& entry : by_id) added_tokens.push_back(std::move(entry.second));
  } catch (const Error& error) {
    refuse("the special tokens of {} are malformed: {}; download the tokenizer's files again",
           (folder / "tokenizer_config.json").string(), error.what());
  }
}

std::string_view TokenizerConfig::named_token(std::string_view name) const {
  for (const auto& [key, token] : named_tokens) {
    if (key == name) return token.content;
  }
  return {};
}

}  // namespace tandem
