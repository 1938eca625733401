// Filters, as in `value | name`.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "core/error.hpp"
#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"
#include "text/jinja/strings.hpp"
#include "util/utf8.hpp"

namespace tandem::jinja {
namespace {

using Kind = Value::Kind;

bool take_flag(Arguments& arguments, std::string_view name) {
  return arguments.take(name, Value(false)).truthy();
}

/// A string, or that many spaces.
std::string indentation(const Value& width) {
  return width.is_string() ? width.string() : repeat(" ", width.integer());
}

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  text = strip(text, Value::none(), Ends::kBoth);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<double> as_float(const Value& value) {
  if (value.is_string()) return parse_number<double>(value.string());
  if (value.is_number() || value.is_undefined()) return value.number();
  return std::nullopt;
}

Value to_integer(const Value& value, const Value& fallback) {
  if (value.is_integer()) return Value(value.integer());
  if (value.kind() == Kind::kBigInteger) return value;
  if (value.is_string()) {
    if (const auto whole = parse_number<int64_t>(value.string())) return Value(*whole);
  }
  const std::optional<double> number = as_float(value);
  if (!number || !std::isfinite(*number)) return fallback;
  if (std::abs(*number) >= 0x1p63) refuse("{} does not fit 64 bits", *number);
  return Value(static_cast<int64_t>(*number));
}

Value tojson(const Value& subject, Arguments& arguments) {
  JsonStyle style;
  style.ensure_ascii = take_flag(arguments, "ensure_ascii");
  if (const Value width = arguments.take("indent", {}); width.is_given()) {
    style.indent = indentation(width);
    style.item_separator = ",";
  }
  if (const Value separators = arguments.take("separators", {}); separators.is_given()) {
    if (separators.list().size() != 2) refuse("'tojson' needs two separators");
    style.item_separator = separators.list()[0].string();
    style.key_separator = separators.list()[1].string();
  }
  style.sort_keys = take_flag(arguments, "sort_keys");
  arguments.budget().spend(subject.weight());
  return Value(to_json(subject, style));
}

Value indent(const Value& subject, Arguments& arguments) {
  const std::string margin = indentation(arguments.take("width", Value(int64_t{4})));
  const bool first = take_flag(arguments, "first");
  const bool blank = take_flag(arguments, "blank");
  const List lines = split_lines(subject.string() + "\n");
  arguments.budget().spend(lines.size() * kItemBytes + margin.size());
  std::string text;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) text += '\n';
    if (i == 0 ? first : blank || lines[i].truthy()) text += margin;
    text += lines[i].string();
    require_fits(text.size());
  }
  return Value(std::move(text));
}

std::optional<Value> scalar_filter(const Value& subject, Arguments& arguments) {
  const std::string_view name = arguments.callee();
  const auto text = [&] {
    return to_text(subject.is_string() ? subject : arguments.budget().scan(subject));
  };
  if (name == "tojson") return tojson(subject, arguments);
  if (name == "default" || name == "d") {
    const Value fallback = arguments.take("default_value", Value(""));
    const bool if_false = take_flag(arguments, "boolean");
    return subject.is_undefined() || (if_false && !subject.truthy()) ? fallback : subject;
  }
  if (name == "string") return subject.is_string() ? subject : Value(to_text(subject));
  if (name == "safe") return Value::markup(to_text(subject));
  if (name == "trim") {
    return Value(strip(text(), arguments.take("chars", Value::none()), Ends::kBoth));
  }
  if (name == "lower") return Value(change_case(text(), LetterCase::kLower));
  if (name == "upper") return Value(change_case(text(), LetterCase::kUpper));
  if (name == "capitalize") return Value(change_case(text(), LetterCase::kCapitalized));
  if (name == "title") return Value(change_case(text(), LetterCase::kWordTitle));
  if (name == "indent") return indent(subject, arguments);
  if (name == "replace") {
    const std::string old = to_text(arguments.take("old"));
    const std::string replacement = to_text(arguments.take("new"));
    const Value limit = arguments.take("count", {});
    return Value(replace(text(), old, replacement, limit.is_given() ? limit.integer() : -1));
  }
  if (name == "int") return to_integer(subject, arguments.take("default", Value(int64_t{0})));
  if (name == "float") {
    const Value fallback = arguments.take("default", Value(0.0));
    const std::optional<double> number = as_float(subject);
    return number ? Value(*number) : fallback;
  }
  if (name == "abs") return combine("*", subject, Value(int64_t{subject.number() < 0 ? -1 : 1}));
  return std::nullopt;
}

/// Follows a path such as "function.name" or "0". With no path, this is the item itself.
Value follow(Value item, const Value& path, Budget& budget) {
  budget.spend(kItemBytes);
  if (!budget.scan(path).is_string()) return path.is_given() ? subscript(item, path, budget) : item;
  for (const Value& step : split(path.string(), Value("."), -1, Ends::kFront)) {
    budget.spend(kItemBytes);
    const auto index = parse_number<int64_t>(step.string());
    item = subscript(item, index ? Value(*index) : step, budget);
  }
  return item;
}

Value map(const List& items, Arguments& arguments) {
  List results;
  size_t weight = 0;
  if (arguments.has_positional()) {
    const Value filter = arguments.take("filter");
    if (filter.string() == "map") refuse("'map' of 'map' is not supported");
    const Arguments rest = arguments.take_rest(filter.string());
    for (const Value& item : items) {
      results.push_back(apply_filter(item, rest));
      require_fits(weight += results.back().weight());
    }
  } else {
    const Value path = arguments.take("attribute");
    const Value fallback = arguments.take("default", {});
    for (const Value& item : items) {
      const Value found = follow(item, path, arguments.budget());
      results.push_back(found.is_undefined() && fallback.is_given() ? fallback : found);
    }
  }
  return Value(std::move(results), Kind::kGenerator);
}

Value select(const List& items, Arguments& arguments) {
  const bool wanted = arguments.callee().starts_with("select");
  const Value path = arguments.callee().ends_with("attr") ? arguments.take("attribute") : Value();
  const Value test = arguments.take("test", Value(""));
  const Arguments rest = arguments.take_rest(test.string());
  List kept;
  for (const Value& item : items) {
    const Value value = follow(item, path, arguments.budget());
    if ((test.truthy() ? apply_test(value, rest) : value.truthy()) == wanted) kept.push_back(item);
  }
  return Value(std::move(kept), Kind::kGenerator);
}

/// Pairs each item with the key that `sort`, `unique`, `min` and `max` compare it by.
std::vector<Dict::Entry> with_keys(const List& items, bool case_sensitive, const Value& path,
                                   Budget& budget) {
  std::vector<Dict::Entry> entries;
  for (const Value& item : items) {
    Value key = follow(item, path, budget);
    budget.scan(key);
    if (key.is_string() && !case_sensitive) {
      key = Value(change_case(key.string(), LetterCase::kLower));
    }
    entries.emplace_back(std::move(key), item);
  }
  return entries;
}

List sorted(std::vector<Dict::Entry> entries, bool descending, Budget& budget) {
  std::stable_sort(entries.begin(), entries.end(), [&](const auto& a, const auto& b) {
    budget.spend(kItemBytes);
    return !compare("==", a.first, b.first, budget) &&
           compare(descending ? ">" : "<", a.first, b.first, budget);
  });
  List items;
  for (Dict::Entry& entry : entries) items.push_back(std::move(entry.second));
  return items;
}

Value dictsort(const Dict& dict, Arguments& arguments) {
  const bool case_sensitive = take_flag(arguments, "case_sensitive");
  const Value column(int64_t{arguments.take("by", Value("key")).string() == "key" ? 0 : 1});
  Budget& budget = arguments.budget();
  return Value(sorted(with_keys(items_of(dict), case_sensitive, column, budget),
                      take_flag(arguments, "reverse"), budget));
}

Value order(const List& items, Arguments& arguments) {
  const std::string_view name = arguments.callee();
  const bool descending = name == "sort" ? take_flag(arguments, "reverse") : name == "max";
  const bool case_sensitive = take_flag(arguments, "case_sensitive");
  Budget& budget = arguments.budget();
  auto entries = with_keys(items, case_sensitive, arguments.take("attribute", {}), budget);
  if (name == "unique") {
    Dict seen;
    List firsts;
    for (const auto& [key, item] : entries) {
      if (seen.find(key) == nullptr) firsts.push_back(item);
      seen.set(key, {});
    }
    return Value(std::move(firsts), Kind::kGenerator);
  }
  List result = sorted(std::move(entries), descending, budget);
  if (name == "sort") return Value(std::move(result));
  return result.empty() ? Value() : result.front();
}

std::optional<Value> sequence_filter(const Value& subject, Arguments& arguments) {
  const std::string_view name = arguments.callee();
  Budget& budget = arguments.budget();
  const auto items = [&] { return budget.pay_for(iterate(subject)).list(); };
  // The lazy filters take any false value, such as None, for an empty sequence.
  if (name == "map") return map(subject.truthy() ? items() : List(), arguments);
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return select(subject.truthy() ? items() : List(), arguments);
  }
  if (name == "sort" || name == "unique" || name == "min" || name == "max") {
    return order(items(), arguments);
  }
  if (name == "list") return Value(items());
  if (name == "dictsort") return dictsort(subject.dict(), arguments);
  if (name == "items") {
    return Value(subject.is_undefined() ? List() : items_of(subject.dict()), Kind::kGenerator);
  }
  if (name == "length" || name == "count") {
    if (subject.is_string()) return Value(utf8::count_characters(subject.string()));
    return Value(subject.is_dict() ? subject.dict().size() : iterate(subject).list().size());
  }
  if (name == "first" || name == "last") {
    const Value sequence = subject.is_string() || subject.is_list() ? subject : Value(items());
    return subscript(sequence, Value(int64_t{name == "first" ? 0 : -1}), budget);
  }
  if (name == "reverse") {
    const Value sequence = subject.is_string() ? subject : Value(items(), Kind::kGenerator);
    return slice(sequence, Value::none(), Value::none(), Value(int64_t{-1}), budget);
  }
  if (name == "join") {
    const std::string separator = to_text(arguments.take("d", {}));
    const Value path = arguments.take("attribute", {});
    List parts = items();
    for (Value& part : parts) part = follow(part, path, budget);
    return Value(join(parts, separator));
  }
  if (name == "sum") {
    const Value path = arguments.take("attribute", {});
    Value total = arguments.take("start", Value(int64_t{0}));
    for (const Value& item : items()) {
      total = budget.pay_for(combine("+", total, follow(item, path, budget)));
    }
    return total;
  }
  return std::nullopt;
}

}  // namespace

Value apply_filter(const Value& subject, Arguments arguments) {
  if (subject.is_string()) arguments.budget().scan(subject);
  arguments.pay();
  std::optional<Value> result = scalar_filter(subject, arguments);
  if (!result) result = sequence_filter(subject, arguments);
  if (!result) refuse("the filter '{}' is not supported", arguments.callee());
  arguments.finish();
  return arguments.budget().pay_for(std::move(*result));
}

}  // namespace tandem::jinja
