#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "server/protocol/json.hpp"

namespace tandem::server {

/// Builds a value from the events of nlohmann's SAX parser, in linear time. The library's own
/// builder searches an object for each new key, and copies all that it holds whenever it grows.
class JsonBuilder {
 public:
  bool null() { return add(nullptr); }
  bool boolean(bool flag) { return add(flag); }
  bool number_integer(int64_t number) { return add(number); }
  bool number_unsigned(uint64_t number) { return add(number); }
  bool number_float(double number, const std::string& /*spelling*/) { return add(number); }
  bool string(std::string& text) { return add(std::move(text)); }
  bool key(std::string& text) { return string(text); }
  static bool binary(Json::binary_t& /*bytes*/) { return false; }

  bool start_array(size_t /*size*/) {
    open_.emplace_back();
    return true;
  }
  bool end_array() { return add(close()); }

  bool start_object(size_t size) { return start_array(size); }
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

  template <typename Exception>
  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const Exception& error) {
    throw Exception(error);
  }

  Json take() { return std::move(open_.front().front()); }

 private:
  bool add(Json value) {
    open_.back().push_back(std::move(value));
    return true;
  }

  Json::array_t close() {
    Json::array_t items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  std::vector<Json::array_t> open_ = std::vector<Json::array_t>(1);
};

}  // namespace tandem::server
