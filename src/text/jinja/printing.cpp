#include "text/jinja/printing.hpp"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/error.hpp"
#include "util/utf8.hpp"

namespace tandem::jinja {
namespace {

using Kind = Value::Kind;

std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  std::string text = fmt::format("{}", number);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

bool is_printable(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(code));
  return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

void append_string_repr(std::string& out, std::string_view text) {
  const bool has_single = text.find('\'') != std::string_view::npos;
  const char32_t quote = has_single && text.find('"') == std::string_view::npos ? '"' : '\'';
  utf8::append(out, quote);
  utf8::for_each(text, [&](char32_t code) {
    if (code == quote || code == '\\') {
      out += {'\\', static_cast<char>(code)};
    } else if (code == '\n' || code == '\r' || code == '\t') {
      out += {'\\', code == '\n' ? 'n' : code == '\r' ? 'r' : 't'};
    } else if (is_printable(code)) {
      utf8::append(out, code);
    } else if (code < 0x100) {
      out += fmt::format("\\x{:02x}", uint32_t{code});
    } else if (code < 0x10000) {
      out += fmt::format("\\u{:04x}", uint32_t{code});
    } else {
      out += fmt::format("\\U{:08x}", uint32_t{code});
    }
  });
  utf8::append(out, quote);
}

void append_repr(std::string& out, const Value& value) {
  const char* separator = "";
  switch (value.kind()) {
    case Kind::kUndefined:
      out += "Undefined";
      break;
    case Kind::kNone:
      out += "None";
      break;
    case Kind::kBool:
      out += value.truthy() ? "True" : "False";
      break;
    case Kind::kInteger:
      out += std::to_string(value.integer());
      break;
    case Kind::kBigInteger:
      out += value.big_integer_digits();
      break;
    case Kind::kFloat:
      out += float_text(value.number());
      break;
    case Kind::kString:
      append_string_repr(out, value.string());
      break;
    case Kind::kList:
    case Kind::kTuple:
      out += value.kind() == Kind::kList ? '[' : '(';
      for (const Value& item : value.list()) {
        out += std::exchange(separator, ", ");
        append_repr(out, item);
      }
      out += value.kind() == Kind::kList ? "]" : value.list().size() == 1 ? ",)" : ")";
      break;
    case Kind::kDict:
      out += '{';
      for (const auto& [key, item] : value.dict()) {
        out += std::exchange(separator, ", ");
        append_repr(out, key);
        out += ": ";
        append_repr(out, item);
      }
      out += '}';
      break;
    default:
      refuse("printing {} is not supported", value.describe());
  }
}

class JsonWriter {
 public:
  JsonWriter(std::string& out, const JsonStyle& style) : out_(out), style_(style) {}

  void write(const Value& value) {
    switch (value.kind()) {
      case Kind::kNone:
        out_ += "null";
        break;
      case Kind::kBool:
        out_ += value.truthy() ? "true" : "false";
        break;
      case Kind::kInteger:
      case Kind::kBigInteger:
        append_repr(out_, value);
        break;
      case Kind::kFloat:
        write_float(value.number());
        break;
      case Kind::kString:
        write_string(value.string());
        break;
      case Kind::kList:
      case Kind::kTuple:
        write_items('[', value.list(), ']');
        break;
      case Kind::kDict:
        write_dict(value.dict());
        break;
      default:
        refuse("cannot write {} as JSON", value.describe());
    }
  }

 private:
  void write(const Dict::Entry& entry) {
    write_string(entry.first.is_string() ? entry.first.string() : to_json(entry.first));
    out_ += style_.key_separator;
    write(entry.second);
  }

  void write_float(double number) {
    if (std::isfinite(number)) {
      out_ += float_text(number);
    } else {
      out_ += std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity";
    }
  }

  void write_string(std::string_view text) {
    constexpr std::u32string_view kEscaped = U"\"\\\b\f\n\r\t";
    constexpr std::string_view kLetters = "\"\\bfnrt";
    out_ += '"';
    utf8::for_each(text, [&](char32_t code) {
      if (const size_t index = kEscaped.find(code); index != std::u32string_view::npos) {
        out_ += {'\\', kLetters[index]};
      } else if (code >= ' ' && (code < 0x7F || !style_.ensure_ascii)) {
        utf8::append(out_, code);
      } else if (code < 0x10000) {
        out_ += fmt::format("\\u{:04x}", uint32_t{code});
      } else {
        const uint32_t offset = code - 0x10000;
        out_ += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + (offset >> 10), 0xDC00 + offset % 1024);
      }
    });
    out_ += '"';
  }

  void write_dict(const Dict& dict) {
    std::vector<Dict::Entry> entries(dict.begin(), dict.end());
    if (style_.sort_keys) {
      std::stable_sort(entries.begin(), entries.end(),
                       [](const auto& a, const auto& b) { return less(a.first, b.first); });
    }
    write_items('{', entries, '}');
  }

  template <typename Item>
  void write_items(char open, const std::vector<Item>& items, char close) {
    out_ += open;
    ++depth_;
    for (const Item& item : items) {
      if (&item != items.data()) out_ += style_.item_separator;
      break_line();
      write(item);
      require_fits(out_.size());
    }
    --depth_;
    if (!items.empty()) break_line();
    out_ += close;
  }

  void break_line() {
    if (!style_.indent) return;
    require_fits(out_.size() + depth_ * style_.indent->size());
    out_ += '\n';
    for (size_t level = 0; level < depth_; ++level) out_ += *style_.indent;
  }

  std::string& out_;
  const JsonStyle& style_;
  size_t depth_ = 0;
};

}  // namespace

std::string to_text(const Value& value) {
  if (value.is_string()) return value.string();
  std::string text;
  if (!value.is_undefined()) append_repr(text, value);
  return text;
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string text;
  JsonWriter(text, style).write(value);
  return text;
}

}  // namespace tandem::jinja
