#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace tandem::server {

/// Keys keep their order, as chat templates print them.
using Json = nlohmann::ordered_json;

constexpr int kMaxJsonDepth = 64;
constexpr int kMaxJsonKeys = 2048;       ///< In one object, where look-up is linear.
constexpr int kMaxJsonValues = 1 << 21;  ///< Each takes many times its text's bytes.

/// Refuses, with a 400, anything but an object within the limits above.
Json parse_body(std::string_view text, const char* name = "the body");
/// The same, with nothing in place of the refusal.
std::optional<Json> parse_object(std::string_view text);

/// Json::empty is false for every string.
inline bool is_empty_string(const Json& value) {
  return value.is_string() && value.get_ref<const std::string&>().empty();
}

/// False, or an empty string, array or object.
inline bool asks_nothing(const Json& value) {
  return value == false || value.empty() || is_empty_string(value);
}

/// Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json& value);
/// A value as a message or a log may show it: escaped, and cut short.
std::string shown(const Json& value);

/// Reads an object's fields by type. A null counts as absent, and a wrong value gets a 400.
class Fields {
 public:
  /// `path` names the object in messages, and is empty for the body itself.
  explicit Fields(const Json& object, std::string path = {});

  const Json* find(const char* name) const;
  const Json& require(const char* name) const;
  std::string path_of(const char* name) const;
  /// Calls `visit` with the fields of each object in that array.
  void for_each(const char* name, const std::function<void(const Fields&)>& visit) const;
  /// Sets `to[as]`, if the field is there.
  void copy(const char* name, Json& to, const char* as = nullptr) const;

  std::optional<bool> flag(const char* name) const;
  std::optional<float> number(const char* name) const;
  std::optional<int> integer(const char* name, int lowest,
                             int highest = std::numeric_limits<int>::max()) const;
  std::optional<std::string> text(const char* name) const;
  std::string required_text(const char* name) const;
  /// An empty array if absent.
  const Json& array(const char* name) const;
  /// With no fields if absent.
  Fields object(const char* name) const;

 private:
  const Json& object_;
  std::string path_;
};

std::vector<int32_t> read_token_ids(const Json& list, const std::string& path);

}  // namespace tandem::server
