// Global functions, as in `range(3)`.

#include <ctime>

#include "core/error.hpp"
#include "text/jinja/builtins.hpp"
#include "text/jinja/printing.hpp"
#include "util/strings.hpp"
#include "util/utf8.hpp"

namespace tandem::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // as in Jinja's sandbox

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

}  // namespace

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

}  // namespace tandem::jinja
