#pragma once

#include <cstddef>

#include "core/error.hpp"
#include "text/jinja/value.hpp"

namespace tandem::jinja {

inline constexpr size_t kMaxSteps = size_t{1} << 24;

/// The work that one rendering may do, as bytes copied. A step counts as kItemBytes.
class Budget {
 public:
  explicit Budget(size_t steps) : steps_(steps) {}

  void spend(size_t bytes) {
    spent_ += bytes;
    if (spent_ > steps_ * kItemBytes) refuse("rendering takes more than {} steps", steps_);
  }

  /// Pays for making `value`.
  Value pay_for(Value value) {
    spend(kItemBytes + value.own_weight());
    return value;
  }

  /// Pays for going through all of `value` a character at a time, which is slower than a copy.
  const Value& scan(const Value& value) {
    spend(value.weight() * sizeof(char32_t));
    return value;
  }

 private:
  size_t steps_;
  size_t spent_ = 0;
};

}  // namespace tandem::jinja
