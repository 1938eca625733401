#pragma once

#include <string_view>

#include "text/jinja/budget.hpp"
#include "text/jinja/value.hpp"

namespace tandem::jinja {

/// `+`, `-`, `*`, `/`, `//`, `%`, `**` or `~`.
Value combine(std::string_view symbol, const Value& left, const Value& right);

/// `==`, `!=`, `<`, `<=`, `>`, `>=`, `in` or `not in`.
bool compare(std::string_view symbol, const Value& left, const Value& right, Budget& budget);

/// `subject.name`, which prefers a method to a key.
Value attribute(const Value& subject, std::string_view name);

/// `subject[key]`, which prefers a key to a method.
Value subscript(const Value& subject, const Value& key, Budget& budget);

/// `subject[start:stop:step]`, with None for a part left out.
Value slice(const Value& subject, const Value& start, const Value& stop, const Value& step,
            Budget& budget);

}  // namespace tandem::jinja
