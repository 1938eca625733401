#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace tandem {

/// Builds a value from the events of nlohmann's SAX parser, in linear time. A subclass handles
/// nulls, the other numbers, errors and the end of an object, whose keys and values alternate.
template <typename Value>
class JsonBuilder {
 public:
  virtual ~JsonBuilder() = default;

  bool boolean(bool flag) { return add(Value(flag)); }
  bool number_integer(int64_t number) { return add(Value(number)); }
  bool string(std::string& text) { return add(Value(std::move(text))); }
  bool key(std::string& text) { return string(text); }
  static bool binary(auto& /*bytes*/) { return false; }
  bool start_array(size_t /*size*/) {
    open_.emplace_back();
    check_limits();
    return true;
  }
  bool end_array() { return add(Value(close())); }
  bool start_object(size_t size) { return start_array(size); }

  Value take() { return std::move(open_.front().front()); }

 protected:
  virtual void check_limits() const {}
  bool add(Value value) {
    check_limits();
    open_.back().push_back(std::move(value));
    return true;
  }
  std::vector<Value> close() {
    std::vector<Value> items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  std::vector<std::vector<Value>> open_ = std::vector<std::vector<Value>>(1);
};

}  // namespace tandem
