#include <algorithm>

#include "core/error.hpp"
#include "text/jinja/builtins.hpp"

namespace tandem::jinja {

bool Arguments::has(std::string_view name) const {
  return has_positional() || std::any_of(keywords_.begin(), keywords_.end(),
                                         [&](const auto& entry) { return entry.first == name; });
}

Value Arguments::take(std::string_view name) {
  if (!has(name)) refuse("'{}' needs the argument '{}'", callee_, name);
  return take(name, {});
}

Value Arguments::take(std::string_view name, const Value& fallback) {
  if (has_positional()) return positional_[taken_++];
  for (auto keyword = keywords_.begin(); keyword != keywords_.end(); ++keyword) {
    if (keyword->first != name) continue;
    Value value = std::move(keyword->second);
    keywords_.erase(keyword);
    return value;
  }
  return fallback;
}

Arguments Arguments::take_rest(std::string_view callee) {
  Arguments rest(callee, *budget_);
  while (has_positional()) rest.add(positional_[taken_++]);
  rest.keywords_ = take_keywords();
  return rest;
}

void Arguments::pay() const {
  for (const Value& value : positional_) budget_->scan(value);
  for (const auto& keyword : keywords_) budget_->scan(keyword.second);
}

void Arguments::finish() const {
  if (has_positional()) refuse("'{}' supports at most {} arguments", callee_, taken_);
  if (!keywords_.empty()) {
    refuse("the argument '{}' of '{}' is not supported", keywords_[0].first, callee_);
  }
}

}  // namespace tandem::jinja
