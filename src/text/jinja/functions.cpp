// Arguments, global functions and methods.

#include <algorithm>
#include <ctime>

#include "base/error.hpp"
#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"
#include "text/jinja/strings.hpp"
#include "text/utf8.hpp"

namespace tandem::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // as in Jinja's sandbox
constexpr int64_t kNoLimit = -1;

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

Value range(Arguments& arguments) {
  int64_t start = 0;
  int64_t stop = arguments.take("stop").integer();
  if (arguments.has_positional()) start = std::exchange(stop, arguments.take("stop").integer());
  const int64_t step = arguments.take("step", Value(int64_t{1})).integer();
  if (step == 0) refuse("a range's step is zero");
  List items;
  for (int64_t i = start; step > 0 ? i < stop : i > stop;) {
    if (items.size() == kMaxRange) refuse("a range has more than {} items", kMaxRange);
    items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value(std::move(items));
}

Value make_dict(Arguments& arguments) {
  Dict entries;
  if (arguments.has_positional()) {
    const Value source = arguments.take("entries");
    for (const Value& pair : source.is_dict() ? items_of(source.dict()) : source.list()) {
      if (pair.list().size() != 2) refuse("'{}' needs pairs", arguments.callee());
      entries.set(pair.list()[0], pair.list()[1]);
    }
  }
  for (auto& [name, value] : arguments.take_keywords()) entries.set(name, std::move(value));
  return Value(std::move(entries));
}

Value format_now(const std::string& format) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  require_fits(format.size() * 16);
  std::string text(format.size() * 16 + 256, '\0');
  text.resize(std::strftime(text.data(), text.size(), format.c_str(), &local));
  utf8::require_valid(text, "the date");
  return Value(std::move(text));
}

Value run_global(std::string_view name, Arguments& arguments) {
  if (name == "range") return range(arguments);
  if (name == "dict" || name == "namespace") return make_dict(arguments);
  if (name == "strftime_now") return format_now(arguments.take("format").string());
  if (name == "raise_exception") {
    refuse("the template raises \"{}\"", to_text(arguments.take("message")));
  }
  refuse("the function '{}' is not supported", name);
}

bool has_affix(std::string_view text, const Value& affixes, Ends end) {
  const auto matches = [&](const Value& affix) {
    return end == Ends::kFront ? text.starts_with(affix.string()) : text.ends_with(affix.string());
  };
  if (affixes.kind() != Value::Kind::kTuple) return matches(affixes);
  return std::any_of(affixes.list().begin(), affixes.list().end(), matches);
}

Value run_string_method(std::string_view text, std::string_view name, Arguments& arguments) {
  if (name == "strip" || name == "lstrip" || name == "rstrip") {
    const Ends ends = name == "strip" ? Ends::kBoth : name == "lstrip" ? Ends::kFront : Ends::kBack;
    return Value(strip(text, arguments.take("chars", Value::none()), ends));
  }
  if (name == "split" || name == "rsplit") {
    const Value separator = arguments.take("sep", Value::none());
    const int64_t limit = arguments.take("maxsplit", Value(kNoLimit)).integer();
    return Value(split(text, separator, limit, name == "split" ? Ends::kFront : Ends::kBack));
  }
  if (name == "splitlines") return Value(split_lines(text));
  if (name == "startswith") return Value(has_affix(text, arguments.take("prefix"), Ends::kFront));
  if (name == "endswith") return Value(has_affix(text, arguments.take("suffix"), Ends::kBack));
  if (name == "removeprefix" || name == "removesuffix") {
    const std::string affix = arguments.take("affix").string();
    if (name == "removeprefix" && text.starts_with(affix)) text.remove_prefix(affix.size());
    if (name == "removesuffix" && text.ends_with(affix)) text.remove_suffix(affix.size());
    return Value(text);
  }
  if (name == "replace") {
    const Value old = arguments.take("old");
    const Value replacement = arguments.take("new");
    const int64_t limit = arguments.take("count", Value(kNoLimit)).integer();
    return Value(replace(text, old.string(), replacement.string(), limit));
  }
  if (name == "find") {
    const size_t at = find_text(text, arguments.take("sub").string());
    if (at == std::string_view::npos) return Value(int64_t{-1});
    return Value(utf8::count_characters(text.substr(0, at)));
  }
  if (name == "count") return Value(count_text(text, arguments.take("sub").string()));
  if (name == "join") {
    return Value(
        join(arguments.budget().pay_for(iterate(arguments.take("iterable"))).list(), text));
  }
  if (name == "lower") return Value(change_case(text, LetterCase::kLower));
  if (name == "upper") return Value(change_case(text, LetterCase::kUpper));
  if (name == "capitalize") return Value(change_case(text, LetterCase::kCapitalized));
  if (name == "title") return Value(change_case(text, LetterCase::kTitle));
  refuse("the string method '{}' is not supported", name);
}

Value run_dict_method(const Value& self, std::string_view name, Arguments& arguments) {
  if (name == "get") {
    const Value* found = self.dict().find(arguments.take("key"));
    const Value fallback = arguments.take("default", Value::none());
    return found != nullptr ? *found : fallback;
  }
  if (name == "copy") return self;
  if (name == "keys") return iterate(self);
  if (name == "items") return Value(items_of(self.dict()));
  List values;
  for (const Dict::Entry& entry : self.dict()) values.push_back(entry.second);
  return Value(std::move(values));
}

}  // namespace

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

List items_of(const Dict& dict) {
  List items;
  for (const auto& [key, value] : dict) items.emplace_back(List{key, value}, Value::Kind::kTuple);
  return items;
}

bool is_global(std::string_view name) {
  return is_among(name, {"range", "dict", "namespace", "raise_exception", "strftime_now", "cycler",
                         "joiner", "lipsum"});
}

Value call_global(Arguments arguments) {
  arguments.pay();
  Value result = run_global(arguments.callee(), arguments);
  arguments.finish();
  return arguments.budget().pay_for(std::move(result));
}

bool has_method(const Value& self, std::string_view name) {
  if (self.is_dict()) return is_among(name, {"get", "items", "keys", "values", "copy"});
  if (self.is_list()) return is_among(name, {"index", "count"});
  return self.is_string() &&
         is_among(name, {"strip",      "lstrip",     "rstrip",   "split",        "rsplit",
                         "splitlines", "startswith", "endswith", "removeprefix", "removesuffix",
                         "replace",    "find",       "count",    "join",         "lower",
                         "upper",      "capitalize", "title",    "format",       "index"});
}

Value call_method(const Value& self, Arguments arguments) {
  const std::string_view name = arguments.callee();
  if (self.is_list()) refuse("the list method '{}' is not supported", name);
  if (self.is_string()) arguments.budget().scan(self);
  arguments.pay();
  Value result = self.is_dict() ? run_dict_method(self, name, arguments)
                                : run_string_method(self.string(), name, arguments);
  arguments.finish();
  return arguments.budget().pay_for(std::move(result));
}

}  // namespace tandem::jinja
