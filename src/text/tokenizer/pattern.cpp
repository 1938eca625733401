#include "text/tokenizer/pattern.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <new>
#include <string>

#include "core/error.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kMaxSourceBytes = 16 << 10;
// Real patterns backtrack a few times a byte. PCRE2's own limit is fixed, and long runs exceed it.
constexpr size_t kBacktracksPerByte = 16;
constexpr size_t kBacktracksPerMatch = 100'000;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string message_of(int error) {
  PCRE2_UCHAR message[256];
  pcre2_get_error_message(error, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

/// Rewrites Oniguruma's Ruby dialect for PCRE2.
class Translator {
 public:
  explicit Translator(std::string_view source) : rest_(source) {}

  std::string run() {
    while (!rest_.empty()) {
      if (rest_[0] == '\\' && rest_.size() > 1) {
        escape();
      } else if (in_class_) {
        if (rest_[0] == '[') unsupported("a nested character class");
        if (rest_.starts_with("&&")) unsupported("'&&'");
        in_class_ = rest_[0] != ']';
        copy(1);
      } else {
        plain();
      }
    }
    return std::move(result_);
  }

 private:
  [[noreturn]] static void unsupported(std::string_view what) {
    refuse("{} in a split pattern is not supported", what);
  }

  void copy(size_t size) { put(size, rest_.substr(0, size)); }
  void put(size_t size, std::string_view replacement) {
    result_ += replacement;
    rest_.remove_prefix(std::min(size, rest_.size()));
  }

  void plain() {
    // Ruby repeats {n,m}+ where Perl makes it possessive, and its (?m) is Perl's (?s).
    if (rest_.starts_with("}+")) unsupported("'{n,m}+'");
    if (rest_.starts_with("(?m")) unsupported("'(?m'");
    if (rest_.starts_with("{,")) return put(2, "{0,");
    in_class_ = rest_[0] == '[';
    copy(rest_.starts_with("[^]") ? 3 : rest_.starts_with("[]") ? 2 : 1);
  }

  void escape() {
    const char letter = rest_[1];
    const size_t brace_end = rest_.substr(2).starts_with('{') ? rest_.find('}') : kNowhere;
    if (letter == 's' || letter == 'S') {  // PCRE2's own also takes U+180E
      put(2, letter == 's' ? "\\p{White_Space}" : "\\P{White_Space}");
    } else if (letter == 'v') {
      put(2, "\\x0B");
    } else if (letter == 'u') {
      put(6, fmt::format("\\x{{{}}}", rest_.substr(2, 4)));
    } else if ((letter == 'p' || letter == 'P') && brace_end != kNowhere) {
      // A long name is a script, which PCRE2 would widen to the characters used with it.
      const std::string_view name = rest_.substr(3, brace_end - 3);
      put(brace_end + 1, fmt::format("\\{}{{{}{}}}", letter, name.size() > 2 ? "sc:" : "", name));
    } else if (std::string_view("wWbBhHQEC").find(letter) != kNowhere) {
      unsupported(fmt::format("'\\{}'", letter));
    } else {
      copy(letter == 'x' && brace_end != kNowhere ? brace_end + 1 : 2);
    }
  }

  std::string_view rest_;
  std::string result_;
  bool in_class_ = false;
};

}  // namespace

Pattern::Workspace::Workspace()
    : match_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free),
      context_(pcre2_match_context_create(nullptr), pcre2_match_context_free) {
  if (!match_ || !context_) throw std::bad_alloc();
}

Pattern Pattern::regex(std::string_view source) {
  if (source.size() > kMaxSourceBytes) {
    refuse("a split pattern of over {} KiB is not supported", kMaxSourceBytes >> 10);
  }
  return {Translator(source).run(), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C};
}

Pattern Pattern::literal(std::string_view text) { return {text, PCRE2_LITERAL}; }

Pattern::Pattern(std::string_view source, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(
      pcre2_compile(units(source), source.size(), options | PCRE2_UTF, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code_) refuse("a split pattern is not supported ({})", message_of(error));
  // Where the JIT is missing or forbidden, the interpreter gives the same matches.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

void Pattern::for_each_match(std::string_view text, Workspace& workspace,
                             const std::function<void(Range)>& visit) const {
  pcre2_match_data* data = workspace.match_.get();
  pcre2_match_context* context = workspace.context_.get();
  const auto match_from = [&](size_t start, uint32_t options) {
    pcre2_set_match_limit(context,
                          kBacktracksPerMatch + kBacktracksPerByte * (text.size() - start));
    return pcre2_match(code_.get(), units(text), text.size(), start, options | PCRE2_NO_UTF_CHECK,
                       data, context);
  };
  int64_t last_end = -1;
  for (size_t start = 0; start < text.size();) {
    int status = match_from(start, 0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = match_from(start, PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) return;
    if (status < 0) {
      refuse("the tokenizer's split pattern gives up on this text ({}); break up its longest run",
             message_of(status));
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data);
    const Range match{static_cast<int64_t>(bounds[0]), static_cast<int64_t>(bounds[1])};
    if (match.empty() && match.end == last_end) {
      start += utf8::front(text.substr(start)).size;
      continue;
    }
    start = last_end = match.end;
    visit(match);
  }
}

}  // namespace tandem
