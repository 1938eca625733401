#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/budget.hpp"
#include "text/jinja/value.hpp"

namespace tandem::jinja {

/// The arguments of one call. The callee takes them in the order of its parameters.
class Arguments {
 public:
  using Keywords = std::vector<std::pair<std::string_view, Value>>;

  Arguments(std::string_view callee, Budget& budget) : callee_(callee), budget_(&budget) {}

  void add(Value value) { positional_.push_back(std::move(value)); }
  void add(std::string_view name, Value value) { keywords_.emplace_back(name, std::move(value)); }

  /// Whether the next parameter, called `name`, was given.
  bool has(std::string_view name) const;
  bool has_positional() const { return taken_ < positional_.size(); }
  /// The next parameter, by position or by name.
  Value take(std::string_view name);
  Value take(std::string_view name, const Value& fallback);
  Keywords take_keywords() { return std::exchange(keywords_, {}); }
  /// Hands what has not been taken to another callee.
  Arguments take_rest(std::string_view callee);
  /// A built-in pays for reading its arguments at each call, as `map` makes many with the same.
  void pay() const;
  /// Refuses what has not been taken.
  void finish() const;

  std::string_view callee() const { return callee_; }
  Budget& budget() const { return *budget_; }

 private:
  std::string_view callee_;
  Budget* budget_;
  List positional_;
  size_t taken_ = 0;
  Keywords keywords_;
};

// Each of these runs the built-in that `arguments.callee()` names, or refuses it by that name.
Value apply_filter(const Value& subject, Arguments arguments);
bool apply_test(const Value& subject, Arguments arguments);
Value call_method(const Value& self, Arguments arguments);
/// For `namespace`, this gives the dict of its attributes.
Value call_global(Arguments arguments);

/// Whether Python has such a method. It may still be unsupported.
bool has_method(const Value& self, std::string_view name);
bool is_global(std::string_view name);

/// A dict's entries as (key, value) tuples.
List items_of(const Dict& dict);

}  // namespace tandem::jinja
