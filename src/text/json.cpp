#include "text/json.hpp"

#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "util/files.hpp"
#include "util/json_builder.hpp"
#include "util/strings.hpp"
#include "util/utf8.hpp"

namespace tandem {
namespace {

struct Builder : JsonBuilder<Json> {
  bool null() { return add(Json::none()); }
  bool number_unsigned(uint64_t number) {
    if (number <= std::numeric_limits<int64_t>::max()) return number_integer(number);
    return add(Json(std::to_string(number), Json::Kind::kBigInteger));
  }
  bool number_float(double number, const std::string& spelling) {
    const bool whole = spelling.find_first_not_of("-0123456789") == std::string::npos;
    return add(whole ? Json(spelling, Json::Kind::kBigInteger) : Json(number));
  }
  bool end_object() {
    jinja::List keys_and_values = close();
    jinja::Dict entries;
    for (size_t i = 0; i < keys_and_values.size(); i += 2) {
      entries.set(std::move(keys_and_values[i]), std::move(keys_and_values[i + 1]));
    }
    return add(Json(std::move(entries)));
  }
  bool parse_error(size_t, const std::string&, const std::exception& error) {
    problem = json_problem(error.what());
    return false;
  }
  void check_limits() const override {
    if (open_.size() > kMaxJsonNesting + 1)
      refuse("values nest more than {} deep", kMaxJsonNesting);
    jinja::require_fits(open_.back().size() * jinja::kItemBytes);
  }

  std::string problem;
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
    if (nlohmann::json::sax_parse(text, &builder)) return builder.take();
  } catch (const Error& error) {
    refuse("{} is too large: {}; make it smaller", what, error.what());
  }
  refuse("{} is not valid JSON ({}); correct it", what, builder.problem);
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
