// Methods of strings and dicts, as in `text.strip()`.
#include <algorithm>

#include "core/error.hpp"
#include "text/jinja/builtins.hpp"
#include "text/jinja/strings.hpp"
#include "util/strings.hpp"
#include "util/utf8.hpp"

namespace tandem::jinja {
namespace {

constexpr int64_t kNoLimit = -1;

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

List items_of(const Dict& dict) {
  List items;
  for (const auto& [key, value] : dict) items.emplace_back(List{key, value}, Value::Kind::kTuple);
  return items;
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
