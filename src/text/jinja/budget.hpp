#pragma once

#include <cstddef>

#include "base/error.hpp"
#include "text/jinja/value.hpp"

namespace tandem::jinja {

/// The work that one rendering may do, as bytes touched. A step counts as kItemBytes, so this
/// allows 16 million of them: a second or two.
class Budget {
 public:
  void spend(size_t bytes) {
    spent_ += bytes;
    if (spent_ > kLimit) refuse("rendering takes more than {} steps", kLimit / kItemBytes);
  }

  /// Pays for making `value`.
  Value pay_for(Value value) {
    spend(kItemBytes + value.own_weight());
    return value;
  }

 private:
  static constexpr size_t kLimit = size_t{1} << 30;
  size_t spent_ = 0;
};

}  // namespace tandem::jinja
