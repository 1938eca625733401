#include "server/protocol/json.hpp"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "server/protocol/api_error.hpp"
#include "server/protocol/json_nesting.hpp"
#include "util/json_builder.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

constexpr size_t kMostShownBytes = 80;

/// nlohmann's own builder searches an object for each new key, and copies it whenever it grows.
struct BodyBuilder : JsonBuilder<Json> {
  bool null() { return add(nullptr); }
  bool number_unsigned(uint64_t number) { return add(number); }
  bool number_float(double number, const std::string& /*spelling*/) { return add(number); }
  bool end_object() {
    Json::array_t keys_and_values = close();
    Json::object_t object;
    object.reserve(keys_and_values.size() / 2);
    std::unordered_map<std::string_view, Json*> values;
    for (size_t i = 0; i < keys_and_values.size(); i += 2) {
      const auto& name = keys_and_values[i].get_ref<const std::string&>();
      Json*& value = values[name];
      if (value == nullptr) value = &object.emplace_back(name, nullptr).second;
      *value = std::move(keys_and_values[i + 1]);
    }
    return add(std::move(object));
  }
  bool parse_error(size_t, const std::string&, const auto& error) { throw error; }
};

void check_limits(std::string_view text) {
  JsonNesting nesting;
  std::array<int, kMaxJsonDepth + 1> keys{};
  int values = 0;
  for (const char byte : text) {
    if (!nesting.push(byte)) continue;
    if (nesting.depth() < 0) return;  // the parser will say what is wrong
    if (nesting.depth() > kMaxJsonDepth) {
      throw ApiError(400,
                     fmt::format("the JSON is nested over {} deep; flatten it", kMaxJsonDepth));
    }
    if ((byte == ',' || byte == '{' || byte == '[') && ++values > kMaxJsonValues) {
      throw ApiError(400, fmt::format("the JSON has over {} values; send fewer", kMaxJsonValues));
    }
    if (byte == '{' || byte == '[') keys[nesting.depth()] = 0;
    if (byte == ':' && ++keys[nesting.depth()] > kMaxJsonKeys) {
      throw ApiError(400, fmt::format("a JSON object has over {} keys; send fewer", kMaxJsonKeys));
    }
  }
}

bool is_integer_within(const Json& value, int lowest, int highest) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= lowest && number <= highest && number == static_cast<int>(number);
}

}  // namespace

Json parse_body(std::string_view text, const char* name) {
  check_limits(text);
  // The parser would take it for the end of the text, and accept whatever follows.
  if (text.find('\0') != std::string_view::npos) {
    throw ApiError(
        400, fmt::format("{} is not valid JSON: it holds a NUL byte; write it as \\u0000", name));
  }
  Json body;
  try {
    BodyBuilder builder;
    Json::sax_parse(text, &builder);
    body = builder.take();
  } catch (const Json::exception& error) {
    throw ApiError(
        400, fmt::format("{} is not valid JSON: {}; correct it", name, json_problem(error.what())));
  }
  if (!body.is_object()) {
    throw ApiError(400, fmt::format("{} is {}; give a JSON object", name, shown(body)));
  }
  return body;
}

std::optional<Json> parse_object(std::string_view text) {
  try {
    return parse_body(text);
  } catch (const ApiError&) {
    return std::nullopt;
  }
}

std::string to_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string shown(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > kMostShownBytes ? text.substr(0, kMostShownBytes) + "..." : text;
}

Fields::Fields(const Json& object, std::string path) : object_(object), path_(std::move(path)) {
  if (!object.is_object()) refuse_field(path_, "is {}; give an object", shown(object));
}

const Json* Fields::find(const char* name) const {
  const auto found = object_.find(name);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

const Json& Fields::require(const char* name) const {
  const Json* value = find(name);
  if (value == nullptr) refuse_field(path_of(name), "is missing; add it");
  return *value;
}

std::string Fields::path_of(const char* name) const {
  return path_.empty() ? name : path_ + "." + name;
}

void Fields::for_each(const char* name, const std::function<void(const Fields&)>& visit) const {
  const Json& items = array(name);
  for (size_t i = 0; i < items.size(); ++i) {
    visit(Fields(items[i], fmt::format("{}[{}]", path_of(name), i)));
  }
}

void Fields::copy(const char* name, Json& to, const char* as) const {
  if (const Json* value = find(name)) to[as != nullptr ? as : name] = *value;
}

std::string Fields::required_text(const char* name) const {
  require(name);
  return *text(name);
}

std::optional<bool> Fields::flag(const char* name) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (value->is_boolean()) return value->get<bool>();
  if (is_integer_within(*value, 0, 1)) return *value == 1;
  refuse_field(path_of(name), "is {}; give true or false", shown(*value));
}

std::optional<float> Fields::number(const char* name) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number()) refuse_field(path_of(name), "is {}; give a number", shown(*value));
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(value->get<double>(), -kLargest, kLargest));
}

std::optional<int> Fields::integer(const char* name, int lowest, int highest) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!is_integer_within(*value, lowest, highest)) {
    refuse_field(path_of(name), "is {}; give a whole number from {} to {}", shown(*value), lowest,
                 highest);
  }
  return value->get<int>();
}

std::optional<std::string> Fields::text(const char* name) const {
  const Json* value = find(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) refuse_field(path_of(name), "is {}; give a string", shown(*value));
  return value->get<std::string>();
}

const Json& Fields::array(const char* name) const {
  static const Json kEmpty = Json::array();
  const Json* value = find(name);
  if (value == nullptr) return kEmpty;
  if (!value->is_array()) refuse_field(path_of(name), "is {}; give an array", shown(*value));
  return *value;
}

Fields Fields::object(const char* name) const {
  static const Json kEmpty = Json::object();
  const Json* value = find(name);
  return Fields(value == nullptr ? kEmpty : *value, path_of(name));
}

std::vector<int32_t> read_token_ids(const Json& list, const std::string& path) {
  if (!list.is_array()) refuse_field(path, "is {}; give an array of token ids", shown(list));
  std::vector<int32_t> ids;
  ids.reserve(list.size());
  for (const Json& id : list) {
    if (!is_integer_within(id, 0, std::numeric_limits<int32_t>::max())) {
      refuse_field(path, "holds {}; give token ids, which are whole numbers from 0", shown(id));
    }
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

}  // namespace tandem::server
