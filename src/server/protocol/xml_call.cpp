#include <set>

#include "server/protocol/json.hpp"
#include "server/protocol/tool_call.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

/// The JSON types that a parameter may have, by nlohmann's names. Empty if the schema names none.
class ParameterTypes {
 public:
  ParameterTypes(const Json& parameters, const std::string& name) : root_(parameters) {
    visit(parameters, [&](const Json& object) {
      const bool listed = object.contains("properties") && object["properties"].contains(name);
      if (listed) visit(object["properties"][name], [&](const Json& schema) { add(schema); });
    });
  }

  std::set<std::string> take() { return std::move(types_); }

 private:
  static constexpr int kMostVisits = 256;

  /// The schema, and those that it refers to or combines.
  void visit(const Json& schema, const std::function<void(const Json&)>& use) {
    if (!schema.is_object() || ++visits_ > kMostVisits) return;
    use(schema);
    for (const char* name : {"anyOf", "oneOf", "allOf"}) {
      if (!schema.contains(name)) continue;
      for (const Json& arm : schema[name]) visit(arm, use);
    }
    if (!schema.contains("$ref")) return;
    try {
      visit(root_.at(Json::json_pointer(schema["$ref"].get<std::string>().erase(0, 1))), use);
    } catch (const Json::exception&) {  // it says nothing about the type
    }
  }

  void add(const Json& schema) {
    if (schema.contains("const")) types_.insert(schema["const"].type_name());
    for (const Json& value : schema.value("enum", Json())) types_.insert(value.type_name());
    for (const Json& type : schema.value("type", Json())) {
      if (type.is_string()) types_.insert(type == "integer" ? "number" : type.get<std::string>());
    }
    for (const char* name : {"pattern", "minLength", "maxLength"}) {
      if (schema.contains(name)) types_.insert("string");
    }
  }

  const Json& root_;
  std::set<std::string> types_;
  int visits_ = 0;
};

std::string escaped_for_json(std::string_view text) {
  const std::string quoted = to_text(text);
  return quoted.substr(1, quoted.size() - 2);
}

/// The template prints a past call's scalars as Python does, and models follow it.
std::string as_json(const std::string& value, const std::set<std::string>& types) {
  std::string text(trimmed(value));
  if (is_among(text, {"True", "False", "None"}) && !types.empty() && !types.contains("string")) {
    text = text == "None" ? "null" : lower_case(text);
  }
  const std::optional<Json> read =
      Json::accept(text) ? parse_object("{\"v\":" + text + "}") : std::nullopt;
  const bool typed = read && !read->front().is_string() &&
                     (!types.contains("string") || types.contains(read->front().type_name()));
  return typed ? text : to_text(value);
}

/// Writes the arguments as JSON while it reads them.
class XmlCallReader final : public CallReader {
 public:
  explicit XmlCallReader(CallSyntax syntax) : syntax_(std::move(syntax)) {}

  bool push(char byte) override {
    if (place_ == Place::kBetween && held_.empty() && is_space(byte)) return false;
    held_ += byte;
    if (place_ == Place::kValue) {
      read_value();
    } else if (place_ == Place::kBetween) {
      read_tag();
    } else {
      read_name();
    }
    return place_ == Place::kClosed || place_ == Place::kMalformed;
  }

  std::optional<ToolCall> whole() override {
    return place_ == Place::kClosed ? std::optional(ToolCall{name_, so_far_.arguments})
                                    : std::nullopt;
  }

 private:
  enum class Place { kFunctionName, kBetween, kParameterName, kValue, kClosed, kMalformed };

  const Json* parameters() const {
    return syntax_.tools && syntax_.tools->contains(name_) ? &syntax_.tools->at(name_) : nullptr;
  }

  void read_name() {
    if (held_.back() == '\n' || held_ == ">") place_ = Place::kMalformed;
    if (held_.back() != '>' || place_ == Place::kMalformed) return;
    held_.pop_back();
    const std::string name = std::exchange(held_, {});
    if (place_ == Place::kFunctionName) {
      name_ = name;
      // Prose can hold such a tag too.
      so_far_ = {parameters() != nullptr ? name : "", "{"};
      place_ = Place::kBetween;
      return;
    }
    so_far_.arguments += (so_far_.arguments.size() > 1 ? ", " : "") + to_text(name) + ": ";
    types_ = parameters() != nullptr ? ParameterTypes(*parameters(), name).take()
                                     : std::set<std::string>();
    place_ = Place::kValue;
    in_string_ = false;
  }

  void read_tag() {
    if (held_ == marker::kXmlParameter) {
      held_.clear();
      place_ = Place::kParameterName;
    } else if (held_ == marker::kXmlFunctionEnd) {
      close();
    } else if (!marker::kXmlParameter.starts_with(held_) &&
               !marker::kXmlFunctionEnd.starts_with(held_)) {
      place_ = Place::kMalformed;
    }
  }

  void close() {
    so_far_.arguments += '}';
    place_ = Place::kClosed;
  }

  /// One line break at each end belongs to the tags.
  std::string take_value(size_t bytes) {
    const size_t skipped = !in_string_ && bytes > 0 && held_.starts_with('\n') ? 1 : 0;
    std::string value = held_.substr(skipped, bytes - skipped);
    held_.erase(0, bytes);
    return value;
  }

  void read_value() {
    for (const std::string_view end : marker::kXmlValueEnds) {
      if (held_.ends_with(end)) return end_value(end);
    }
    // A string goes out as it comes, but for what may begin its end, and once it cannot be null.
    constexpr size_t kHeldBytes = 32;
    if (held_.size() <= kHeldBytes || !types_.contains("string") ||
        types_.size() > 1 + types_.count("null"))
      return;
    size_t bytes = held_.size() - marker::kXmlValueEnds.back().size() - 1;
    while ((held_[bytes] & 0xC0) == 0x80) --bytes;
    so_far_.arguments += (in_string_ ? "" : "\"") + escaped_for_json(take_value(bytes));
    in_string_ = true;
  }

  void end_value(std::string_view end) {
    std::string value = take_value(held_.size() - end.size());
    if (!end.starts_with('\n') && value.ends_with('\n')) value.pop_back();
    so_far_.arguments += in_string_ ? escaped_for_json(value) + '"' : as_json(value, types_);
    held_.clear();
    place_ = end == marker::kXmlParameterEnd ? Place::kBetween : Place::kParameterName;
    if (end.starts_with(marker::kXmlFunctionEnd)) close();
  }

  CallSyntax syntax_;
  Place place_ = Place::kFunctionName;
  std::string name_;
  std::string held_;
  std::set<std::string> types_;
  bool in_string_ = false;  // whose opening quote is written
};

}  // namespace

std::unique_ptr<CallReader> xml_call_reader(const CallSyntax& syntax) {
  return std::make_unique<XmlCallReader>(syntax);
}

}  // namespace tandem::server
