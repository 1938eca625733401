#pragma once

#include <cstdint>
#include <utility>

#include "text/jinja/syntax.hpp"
#include "text/jinja/value.hpp"

namespace tandem::jinja {

/// The one mutable value, which carries state out of a loop.
class Namespace : public Object {
 public:
  explicit Namespace(Dict attributes) : attributes_(std::move(attributes)) {}

  Value attribute(std::string_view name) const override {
    const Value* value = attributes_.find(name);
    return value != nullptr ? *value : Value::undefined(name);
  }
  void set(std::string_view name, Value value) { attributes_.set(name, std::move(value)); }

 private:
  Dict attributes_;
};

/// The `loop` variable.
class Loop : public Object {
 public:
  explicit Loop(Value items) : items_(std::move(items)) {}

  bool done() const { return index_ == items_.list().size(); }
  const Value& item() const { return items_.list()[index_]; }
  void advance() { ++index_; }

  Value attribute(std::string_view name) const override {
    const List& items = items_.list();
    if (name == "index0") return Value(index_);
    if (name == "index") return Value(index_ + 1);
    if (name == "first") return Value(index_ == 0);
    if (name == "last") return Value(index_ + 1 == items.size());
    if (name == "length") return Value(items.size());
    if (name == "revindex") return Value(items.size() - index_);
    if (name == "revindex0") return Value(items.size() - index_ - 1);
    if (name == "depth") return Value(int64_t{1});
    if (name == "depth0") return Value(int64_t{0});
    if (name == "previtem" && index_ > 0) return items[index_ - 1];
    if (name == "nextitem" && index_ + 1 < items.size()) return items[index_ + 1];
    return Value::undefined(name);
  }

 private:
  Value items_;
  size_t index_ = 0;
};

/// A macro sees the variables of the scope that defined it, as they are when it is called.
struct Macro : Object {
  Macro(const Statement& statement, uint64_t scope) : definition(statement), scope_id(scope) {}

  const Statement& definition;
  uint64_t scope_id;
};

}  // namespace tandem::jinja
