#include "text/jinja/lexer.hpp"

#include <algorithm>
#include <charconv>

#include "core/error.hpp"
#include "text/jinja/strings.hpp"
#include "util/utf8.hpp"

namespace tandem::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kMaxNameBytes = 256;  // as each use of a name hashes it

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_part(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

/// Jinja reads every line end as LF, and drops the last one.
std::string unify_line_ends(std::string_view source) {
  std::string text = replace(replace(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_text(find_opener());
      if (rest_.empty()) break;
      const char opener = rest_[1];
      skip(peek(2) == '-' || peek(2) == '+' ? 3 : 2);
      if (opener == '#') {
        skip_comment();
      } else if (opener == '%' && bare_tag_size(rest_, "raw") != 0) {
        read_raw();
      } else {
        read_tag(opener == '%');
      }
    }
    emit(Token::Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  char peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }
  void emit(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  std::string_view skip(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += std::count(taken.begin(), taken.end(), '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }
  void skip_space() { skip(rest_.size() - utf8::trim_front(rest_, is_python_space).size()); }

  size_t find_opener() const {
    for (size_t at = rest_.find('{'); at != kNowhere; at = rest_.find('{', at + 1)) {
      if (peek(at + 1) == '{' || peek(at + 1) == '%' || peek(at + 1) == '#') return at;
    }
    return rest_.size();
  }

  /// Reads the text before a tag, trimmed as that tag asks.
  void read_text(size_t size) {
    std::string_view text = rest_.substr(0, size);
    if (peek(size + 2) == '-') {
      text = utf8::trim_back(text, is_python_space);
    } else if (size < rest_.size() && peek(size + 1) != '{' && peek(size + 2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      const size_t offset = source_.size() - rest_.size() + last_line;
      const bool starts_line = offset == 0 || source_[offset - 1] == '\n';
      if (starts_line && utf8::trim_front(text.substr(last_line), is_python_space).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) emit(Token::Kind::kText, text);
    skip(size);
  }

  /// Skips `closer`, if it is next, and the white space that it swallows.
  bool skip_closer(std::string_view closer, bool trims_newline) {
    const char sign = peek(0);
    const bool has_sign = sign == '-' || (sign == '+' && closer != "}}");
    if (!rest_.substr(has_sign ? 1 : 0).starts_with(closer)) return false;
    skip(has_sign ? 3 : 2);
    if (sign == '-') skip_space();
    if (!has_sign && trims_newline && peek(0) == '\n') skip(1);
    return true;
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNowhere) refuse("line {}: a comment is never closed", line_);
    skip(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
    skip_closer("#}", true);
  }

  /// The distance to the closer if `text` is the inside of a tag that holds only `name`, else 0.
  static size_t bare_tag_size(std::string_view text, std::string_view name) {
    std::string_view rest = utf8::trim_front(text, is_python_space);
    if (!rest.starts_with(name)) return 0;
    rest = utf8::trim_front(rest.substr(name.size()), is_python_space);
    const bool closes =
        rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
    return closes ? text.size() - rest.size() : 0;
  }

  void read_raw() {
    skip(bare_tag_size(rest_, "raw"));
    skip_closer("%}", false);
    for (size_t at = rest_.find("{%"); at != kNowhere; at = rest_.find("{%", at + 1)) {
      const size_t opener = peek(at + 2) == '-' || peek(at + 2) == '+' ? 3 : 2;
      if (const size_t size = bare_tag_size(rest_.substr(at + opener), "endraw")) {
        read_text(at);
        skip(opener + size);
        skip_closer("%}", true);
        return;
      }
    }
    refuse("line {}: 'raw' has no 'endraw'", line_);
  }

  void read_tag(bool is_statement) {
    const int first_line = line_;
    const std::string_view closer = is_statement ? "%}" : "}}";
    emit(is_statement ? Token::Kind::kOpenTag : Token::Kind::kOpenPrint, "");
    int open_braces = 0;
    for (skip_space(); open_braces > 0 || !skip_closer(closer, is_statement); skip_space()) {
      if (rest_.empty()) refuse("line {}: a tag is never closed with '{}'", first_line, closer);
      open_braces += peek(0) == '{' ? 1 : peek(0) == '}' ? -1 : 0;
      read_token();
    }
    tokens_.push_back({Token::Kind::kClose, std::string(closer), tokens_.back().line});
  }

  void read_token() {
    const char first = peek(0);
    if (first == '"' || first == '\'') return read_string();
    if (is_digit(first)) return read_number();
    if (is_name_part(first)) {
      const size_t size =
          std::find_if_not(rest_.begin(), rest_.end(), is_name_part) - rest_.begin();
      if (size > kMaxNameBytes) refuse("line {}: a name is over {} bytes", line_, kMaxNameBytes);
      return emit(Token::Kind::kName, skip(size));
    }
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return emit(Token::Kind::kSymbol, skip(2));
    }
    if (std::string_view("+-*/%~<>=()[]{}.,:|").find(first) == kNowhere) {
      refuse("line {}: unexpected character '{}'", line_, rest_.substr(0, utf8::front(rest_).size));
    }
    emit(Token::Kind::kSymbol, skip(1));
  }

  void read_number() {
    size_t size = 0;
    const auto read_digits = [&] {
      while (is_digit(peek(size)) || (peek(size) == '_' && is_digit(peek(size + 1)))) ++size;
    };
    read_digits();
    const size_t whole_size = size;
    if (tokens_.back().kind != Token::Kind::kSymbol ||
        tokens_.back().text != ".") {  // not as in a.0.1
      if (peek(size) == '.' && is_digit(peek(size + 1))) {
        ++size;
        read_digits();
      }
      const size_t exponent = size + (peek(size + 1) == '-' || peek(size + 1) == '+' ? 2 : 1);
      if ((peek(size) == 'e' || peek(size) == 'E') && is_digit(peek(exponent))) {
        size = exponent;
        read_digits();
      }
    }
    emit(size == whole_size ? Token::Kind::kInteger : Token::Kind::kFloat,
         replace(skip(size), "_", ""));
  }

  void read_string() {
    const int first_line = line_;
    const char quote = skip(1)[0];
    std::string text;
    while (peek(0) != quote) {
      if (rest_.size() < 2) refuse("line {}: a string is never closed", first_line);
      if (peek(0) == '\\') {
        skip(1);
        read_escape(text);
      } else {
        text += skip(1);
      }
    }
    skip(1);
    tokens_.push_back({Token::Kind::kString, std::move(text), first_line});
  }

  void read_escape(std::string& text) {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = peek(0);
    if (const size_t index = kLetters.find(letter); index != kNowhere) {
      text += kMeanings[index];
      skip(1);
    } else if (letter == '\n') {
      skip(1);
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      skip(1);
      utf8::append(text, read_code(letter == 'x' ? 2 : letter == 'u' ? 4 : 8, 16));
    } else if (letter >= '0' && letter <= '7') {
      utf8::append(text, read_code(std::min<size_t>(3, rest_.find_first_not_of("01234567")), 8));
    } else if (letter == 'N') {
      refuse("line {}: the escape \\N is not supported", line_);
    } else {
      text += '\\';
    }
  }

  char32_t read_code(size_t digit_count, int base) {
    const std::string_view digits = skip(digit_count);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    const bool is_character = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
    if (static_cast<size_t>(end - digits.data()) != digit_count || !is_character) {
      refuse("line {}: an escape in a string names no character", line_);
    }
    return code;
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  const std::string text = unify_line_ends(source);
  return Lexer(text).run();
}

}  // namespace tandem::jinja
