// Tests, as in `value is name`.
#include "core/error.hpp"
#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"

namespace tandem::jinja {
namespace {

using Kind = Value::Kind;

bool run_test(const Value& subject, Arguments& arguments) {
  const std::string_view name = arguments.callee();
  const Kind kind = subject.kind();
  if (name == "defined") return !subject.is_undefined();
  if (name == "undefined") return subject.is_undefined();
  if (name == "none") return subject.is_none();
  if (name == "string") return subject.is_string();
  if (name == "mapping") return subject.is_dict();
  if (name == "boolean") return kind == Kind::kBool;
  if (name == "true") return kind == Kind::kBool && subject.truthy();
  if (name == "false") return kind == Kind::kBool && !subject.truthy();
  if (name == "integer") return kind == Kind::kInteger || kind == Kind::kBigInteger;
  if (name == "float") return kind == Kind::kFloat;
  if (name == "number") return subject.is_number() || kind == Kind::kBigInteger;
  if (name == "iterable" || name == "sequence") {
    if (kind == Kind::kGenerator) return name == "iterable";
    return subject.is_string() || subject.is_list() || subject.is_dict() || subject.is_undefined();
  }
  if (name == "odd" || name == "even" || name == "divisibleby") {
    const Value divisor = name == "divisibleby" ? arguments.take("num") : Value(int64_t{2});
    return combine("%", subject, divisor).number() == (name == "odd" ? 1 : 0);
  }
  if (name == "sameas") {
    const Value other = arguments.take("other");
    return kind == other.kind() && compare("==", subject, other, arguments.budget());
  }
  static constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"in", "in"}, {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"},
      {"le", "<="}, {"gt", ">"},  {"lessthan", "<"}, {"greaterthan", ">"}, {"ge", ">="}};
  for (const auto& [word, symbol] : kComparisons) {
    if (name != word && name != symbol) continue;
    return compare(symbol, subject, arguments.take("other"), arguments.budget());
  }
  refuse("the test '{}' is not supported", name);
}

}  // namespace

bool apply_test(const Value& subject, Arguments arguments) {
  const bool result = run_test(subject, arguments);
  arguments.finish();
  return result;
}

}  // namespace tandem::jinja
