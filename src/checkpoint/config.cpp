#include "checkpoint/config.hpp"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "checkpoint/placeholder.hpp"
#include "core/error.hpp"
#include "util/files.hpp"
#include "util/strings.hpp"

namespace tandem {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxSize = std::numeric_limits<int32_t>::max();

/// Python writes NaN and Infinity, which JSON lacks. As strings they are harmless under a key that
/// nobody reads, and refused by name where a number is wanted. The same pass bounds the depth.
std::string to_strict_json(std::string_view text, const std::string& file) {
  std::string strict;
  bool in_string = false;
  int64_t depth = 0;
  while (!text.empty()) {
    const char next = text.front();
    size_t length = 1;
    if (in_string) {
      if (next == '\\' && text.size() > 1) length = 2;
      in_string = next != '"';
    } else if (next == '"') {
      in_string = true;
    } else if (next == '}' || next == ']') {
      --depth;
    } else if ((next == '{' || next == '[') && ++depth > kMaxJsonNesting) {
      refuse("{} is nested more than {} levels deep; restore the model's own file", file,
             kMaxJsonNesting);
    } else {
      for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (text.starts_with(word)) length = word.size();
      }
    }
    const bool quoted = !in_string && length > 1;
    if (quoted) strict += '"';
    strict += text.substr(0, length);
    if (quoted) strict += '"';
    text.remove_prefix(length);
  }
  return strict;
}

std::string_view reason_of(const Json::exception& error) {
  const std::string_view reason = json_problem(error.what());
  return reason.substr(0, reason.find("; "));  // which would read as the remedy
}

std::string abridged(const Json& value) {
  constexpr size_t kMaxLength = 60;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

std::optional<int64_t> as_integer(const Json& value) {
  if (value.is_number_float()) {
    const auto real = value.get<double>();
    if (real != std::trunc(real) || std::abs(real) >= 0x1p63) return std::nullopt;
    return static_cast<int64_t>(real);
  }
  if (!value.is_number_integer()) return std::nullopt;
  const auto whole = value.get<int64_t>();
  if (value.is_number_unsigned() && whole < 0) return std::nullopt;
  return whole;
}

std::optional<int64_t> as_size(const Json& value) {
  const std::optional<int64_t> whole = as_integer(value);
  return whole && *whole >= 1 && *whole <= kMaxSize ? whole : std::nullopt;
}

std::optional<double> as_number(const Json& value) {
  return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
}

std::optional<bool> as_flag(const Json& value) {
  return value.is_boolean() ? std::optional(value.get<bool>()) : std::nullopt;
}

std::optional<std::string> as_text(const Json& value) {
  return value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
}

constexpr const char* kOptionRemedy = R"(write it like '{"key": 1}')";

/// With the keys of its `text_config` beside its own.
Json read_object(std::string_view text, const std::string& name, const char* remedy) {
  Json object;
  try {
    object = Json::parse(to_strict_json(text, name));
  } catch (const Json::exception& error) {
    refuse("{} is not valid JSON ({}); correct it, or {}", name, reason_of(error), remedy);
  }
  if (!object.is_object()) {
    refuse("{} must hold a JSON object, not {}; {}", name, abridged(object), remedy);
  }
  if (const Json nested = object.value("text_config", Json()); nested.is_object()) {
    for (const auto& [key, value] : nested.items()) {
      if (object[key].is_null()) object[key] = value;
    }
  }
  return object;
}

void override_keys(Json& object, Json overrides) {
  if (overrides.value("rope_parameters", Json()).is_object()) {
    // These belong to the weights, though newer configs keep them beside the scaling.
    const Json own = object.value("rope_parameters", Json());
    for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
      if (own.contains(key)) overrides["rope_parameters"].emplace(key, own[key]);
    }
    object.erase("rope_scaling");  // which would win
  }
  object.update(overrides);
}

}  // namespace

struct Config::Node {
  template <typename T>
  using Reader = std::optional<T> (*)(const Json&);

  std::string file;
  std::string prefix;  // the keys that lead here, such as "rope_scaling."
  Json object;

  const Json* find(std::string_view key) const {
    const auto found = object.find(key);
    return found == object.end() || found->is_null() ? nullptr : &*found;
  }

  [[noreturn]] void reject(std::string_view key, std::string_view wanted, const Json& value) const {
    refuse("\"{}{}\" in {} must be {}, not {}; correct it, or restore the model's own file", prefix,
           key, file, wanted, abridged(value));
  }

  template <typename T>
  std::optional<T> one(std::string_view key, Reader<T> read, std::string_view wanted) const {
    const Json* value = find(key);
    if (value == nullptr) return std::nullopt;
    std::optional<T> result = read(*value);
    if (!result) reject(key, wanted, *value);
    return result;
  }

  template <typename T>
  std::vector<T> many(std::string_view key, Reader<T> read, std::string_view wanted) const {
    const Json* list = find(key);
    if (list == nullptr) return {};
    if (!list->is_array()) return {*one(key, read, fmt::format("{} or a list of them", wanted))};
    std::vector<T> results;
    for (const Json& item : *list) {
      std::optional<T> result = read(item);
      if (!result) reject(fmt::format("{}[{}]", key, results.size()), wanted, item);
      results.push_back(std::move(*result));
    }
    return results;
  }
};

Config::Config(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

Config Config::load(const std::filesystem::path& file, std::string_view overrides) {
  const std::string text = read_model_file(file, kMaxSettingsBytes);
  refuse_placeholder(file, text);
  Json object = read_object(text, file, "restore the model's own file");
  if (!overrides.empty()) {
    override_keys(object, read_object(overrides, "--hf-overrides", kOptionRemedy));
  }
  return Config(std::make_shared<Node>(Node{file, "", std::move(object)}));
}

Config Config::parse(std::string_view text, std::string name) {
  Json object = read_object(text, name, kOptionRemedy);
  return Config(std::make_shared<Node>(Node{std::move(name), "", std::move(object)}));
}

const std::string& Config::file() const { return node_->file; }

bool Config::has(std::string_view key) const { return node_->object.contains(key); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& entry : node_->object.items()) keys.push_back(entry.key());
  return keys;
}

int64_t Config::size(std::string_view key) const {
  if (node_->find(key) == nullptr) {
    refuse("{} lacks \"{}{}\"; add it, or restore the model's own file", file(), node_->prefix,
           key);
  }
  return size(key, 0);
}

int64_t Config::size(std::string_view key, int64_t fallback) const {
  return node_->one(key, as_size, "a whole number from 1 to 2147483647").value_or(fallback);
}

std::optional<int64_t> Config::integer(std::string_view key) const {
  return node_->one(key, as_integer, "a whole number");
}

std::optional<double> Config::number(std::string_view key) const {
  return node_->one(key, as_number, "a finite number");
}

std::optional<bool> Config::flag(std::string_view key) const {
  return node_->one(key, as_flag, "true or false");
}

std::optional<std::string> Config::text(std::string_view key) const {
  return node_->one(key, as_text, "a string");
}

std::string Config::json(std::string_view key) const {
  const Json* value = node_->find(key);
  return value == nullptr ? "null" : abridged(*value);
}

std::optional<Config> Config::object(std::string_view key) const {
  const Json* value = node_->find(key);
  if (value == nullptr) return std::nullopt;
  if (!value->is_object()) node_->reject(key, "an object", *value);
  if (value->empty()) return std::nullopt;
  return Config(
      std::make_shared<Node>(Node{file(), fmt::format("{}{}.", node_->prefix, key), *value}));
}

std::vector<int64_t> Config::integers(std::string_view key) const {
  return node_->many(key, as_integer, "a whole number");
}

std::vector<std::string> Config::texts(std::string_view key) const {
  return node_->many(key, as_text, "a string");
}

}  // namespace tandem
