#include "text/jinja/operators.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.hpp"
#include "text/jinja/builtins.hpp"
#include "text/jinja/printing.hpp"
#include "text/jinja/strings.hpp"
#include "util/utf8.hpp"

namespace tandem::jinja {
namespace {

bool power_overflows(int64_t base, int64_t exponent, int64_t* result) {
  for (*result = 1; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1 && __builtin_mul_overflow(*result, base, result)) return true;
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
  }
  return false;
}

int64_t combine_integers(std::string_view symbol, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflow = false;
  if (symbol == "+") {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (symbol == "-") {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (symbol == "*") {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (symbol == "**") {
    overflow = power_overflows(a, b, &result);
  } else if (a == std::numeric_limits<int64_t>::min() && b == -1) {
    overflow = true;
  } else {
    const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
    result = symbol == "%" ? a % b + (rounds_down ? b : 0) : a / b - (rounds_down ? 1 : 0);
  }
  if (overflow) refuse("{} {} {} does not fit 64 bits", a, symbol, b);
  return result;
}

double combine_floats(std::string_view symbol, double a, double b) {
  if (symbol == "+") return a + b;
  if (symbol == "-") return a - b;
  if (symbol == "*") return a * b;
  if (symbol == "/") return a / b;
  if (symbol == "**") return std::pow(a, b);
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return symbol == "%" ? std::copysign(remainder, b) : std::round((a - remainder) / b);
}

Value combine_numbers(std::string_view symbol, const Value& left, const Value& right) {
  if ((symbol[0] == '/' || symbol == "%") && right.number() == 0) refuse("division by zero");
  const bool fractional = symbol == "/" || (symbol == "**" && right.number() < 0);
  if (left.is_integer() && right.is_integer() && !fractional) {
    return Value(combine_integers(symbol, left.integer(), right.integer()));
  }
  return Value(combine_floats(symbol, left.number(), right.number()));
}

std::string as_html(const Value& value) {
  static constexpr std::pair<std::string_view, std::string_view> kEntities[] = {
      {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&#34;"}, {"'", "&#39;"}};
  std::string text = value.string();
  if (value.is_markup()) return text;
  for (const auto& [character, entity] : kEntities) text = replace(text, character, entity);
  return text;
}

Value repeated(const Value& sequence, int64_t count) {
  if (sequence.is_string()) return Value(repeat(sequence.string(), count));
  List items;
  for (const List& part = sequence.list(); count > 0 && !part.empty(); --count) {
    items.insert(items.end(), part.begin(), part.end());
    require_fits(items.size() * kItemBytes);
  }
  return Value(std::move(items), sequence.kind());
}

bool contains(const Value& whole, const Value& part, Budget& budget) {
  budget.spend(part.weight());
  if (whole.is_dict()) return whole.dict().find(part) != nullptr;
  budget.spend(whole.weight());
  if (whole.is_string()) return find_text(whole.string(), part.string()) != std::string::npos;
  if (whole.is_undefined()) return false;
  if (!whole.is_list()) refuse("cannot look for {} in {}", part.describe(), whole.describe());
  return std::find(whole.list().begin(), whole.list().end(), part) != whole.list().end();
}

std::u32string characters_of(const Value& text, Budget& budget) {
  std::u32string characters;
  utf8::for_each(budget.scan(text).string(), [&](char32_t code) { characters += code; });
  return characters;
}

/// Visits the positions that a Python slice selects from a sequence of `size`.
template <typename Visit>
void for_each_position(int64_t size, const Value& start, const Value& stop, const Value& step,
                       Visit&& visit) {
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) refuse("a slice's step is zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto resolve = [&](const Value& bound, int64_t otherwise) {
    if (bound.is_none()) return otherwise;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? size : 0), low, high);
  };
  const int64_t end = resolve(stop, stride > 0 ? high : low);
  for (int64_t i = resolve(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end;
       i += stride) {
    visit(i);
  }
}

}  // namespace

Value combine(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~") return Value(to_text(left) + to_text(right));
  if (left.is_number() && right.is_number()) return combine_numbers(symbol, left, right);
  if (symbol == "+" && left.kind() == right.kind()) {
    if (left.is_markup() || right.is_markup()) return Value::markup(as_html(left) + as_html(right));
    if (left.is_string()) return Value(left.string() + right.string());
    if (left.is_list()) {
      List items = left.list();
      items.insert(items.end(), right.list().begin(), right.list().end());
      return Value(std::move(items), left.kind());
    }
  }
  if (symbol == "*" && (left.is_integer() || right.is_integer())) {
    const Value& sequence = left.is_integer() ? right : left;
    const Value& count = left.is_integer() ? left : right;
    if (sequence.is_string() || sequence.is_list()) return repeated(sequence, count.integer());
  }
  if (symbol == "%" && left.is_string()) refuse("formatting a string with '%' is not supported");
  refuse("cannot apply '{}' to {} and {}", symbol, left.describe(), right.describe());
}

bool compare(std::string_view symbol, const Value& left, const Value& right, Budget& budget) {
  if (symbol.ends_with("in")) return contains(right, left, budget) == (symbol == "in");
  budget.spend(std::min(left.weight(), right.weight()));
  if (symbol == "==" || symbol == "!=") return (left == right) == (symbol == "==");
  const bool strictly = symbol[0] == '<' ? less(left, right) : less(right, left);
  return strictly || (symbol.ends_with('=') && left == right);
}

Value attribute(const Value& subject, std::string_view name) {
  if (subject.is_undefined()) refuse("cannot read '{}' of {}", name, subject.describe());
  if (const Object* object = subject.object()) return object->attribute(name);
  if (has_method(subject, name)) return Value(Function{std::string(name), subject});
  return subject[name];
}

Value subscript(const Value& subject, const Value& key, Budget& budget) {
  budget.spend(key.own_weight());
  if (subject.is_dict()) {
    if (const Value* found = subject.dict().find(key)) return *found;
  }
  if (key.is_string()) return attribute(subject, key.string());
  if (subject.is_undefined()) refuse("cannot index {}", subject.describe());
  if (!key.is_integer()) return {};
  const auto position_in = [&](size_t size) -> size_t {
    return key.integer() + (key.integer() < 0 ? size : 0);
  };
  if (subject.is_list()) {
    const size_t position = position_in(subject.list().size());
    if (position < subject.list().size()) return subject.list()[position];
  } else if (subject.is_string()) {
    const std::u32string characters = characters_of(subject, budget);
    if (const size_t position = position_in(characters.size()); position < characters.size()) {
      std::string text;
      utf8::append(text, characters[position]);
      return Value(std::move(text));
    }
  }
  return Value::undefined(fmt::format("[{}]", key.integer()));
}

Value slice(const Value& subject, const Value& start, const Value& stop, const Value& step,
            Budget& budget) {
  if (subject.is_string()) {
    const std::u32string characters = characters_of(subject, budget);
    std::string text;
    for_each_position(characters.size(), start, stop, step,
                      [&](int64_t i) { utf8::append(text, characters[i]); });
    return Value(std::move(text));
  }
  if (!subject.is_list()) refuse("cannot slice {}", subject.describe());
  List items;
  for_each_position(subject.list().size(), start, stop, step,
                    [&](int64_t i) { items.push_back(subject.list()[i]); });
  return budget.pay_for(Value(std::move(items), subject.kind()));
}

}  // namespace tandem::jinja
