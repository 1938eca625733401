#include "text/json.hpp"

#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/model_file.hpp"
#include "base/strings.hpp"
#include "base/utf8.hpp"

namespace tandem {
namespace {

/// Receives the events of nlohmann's SAX parser.
class Builder {
 public:
  bool null() { return add(Json::none()); }
  bool boolean(bool flag) { return add(Json(flag)); }
  bool number_integer(int64_t number) { return add(Json(number)); }
  bool number_unsigned(uint64_t number) {
    if (number <= std::numeric_limits<int64_t>::max()) return number_integer(number);
    return add(Json(std::to_string(number), Json::Kind::kBigInteger));
  }
  bool number_float(double number, const std::string& spelling) {
    const bool whole = spelling.find_first_not_of("-0123456789") == std::string::npos;
    return add(whole ? Json(spelling, Json::Kind::kBigInteger) : Json(number));
  }
  bool string(std::string& text) { return add(Json(std::move(text))); }
  bool key(std::string& text) { return string(text); }
  static bool binary(nlohmann::json::binary_t&) { return false; }

  bool start_array(size_t) {
    if (open_.size() > kMaxJsonNesting) refuse("values nest more than {} deep", kMaxJsonNesting);
    open_.emplace_back();
    return true;
  }
  bool end_array() { return add(Json(close())); }

  bool start_object(size_t size) { return start_array(size); }
  bool end_object() {
    jinja::List keys_and_values = close();
    jinja::Dict entries;
    for (size_t i = 0; i < keys_and_values.size(); i += 2) {
      entries.set(std::move(keys_and_values[i]), std::move(keys_and_values[i + 1]));
    }
    return add(Json(std::move(entries)));
  }

  bool parse_error(size_t, const std::string&, const std::exception& error) {
    problem_ = json_problem(error.what());
    return false;
  }

  const Json& result() const { return open_.front().front(); }
  const std::string& problem() const { return problem_; }

 private:
  bool add(Json value) {
    jinja::require_fits(open_.back().size() * jinja::kItemBytes);
    open_.back().push_back(std::move(value));
    return true;
  }

  jinja::List close() {
    jinja::List items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  std::vector<jinja::List> open_{1};
  std::string problem_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  utf8::require_valid(text, what);
  // The parser would take a NUL for the end of the text.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    refuse("{} is not valid JSON (a NUL byte at offset {}); correct it", what, nul);
  }
  Builder builder;
  try {
    if (nlohmann::json::sax_parse(text, &builder)) return builder.result();
  } catch (const Error& error) {
    refuse("{} is too large: {}; make it smaller", what, error.what());
  }
  refuse("{} is not valid JSON ({}); correct it", what, builder.problem());
}

Json read_json_object(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return {};
  Json json = parse_json(read_model_file(path, kMaxSettingsBytes), path.string());
  if (!json.is_dict()) {
    refuse("{} holds {}, not a JSON object; download it again", path.string(), json.describe());
  }
  return json;
}

}  // namespace tandem
