#include "grammar/json_schema.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::grammar {
namespace {

constexpr int kMaxSubschemas = 20'000;
constexpr int kMaxSchemaDepth = 200;

/// Nothing, if no value matches.
using Rewritten = std::optional<Json>;

// XGrammar's own allow 30 February, and more that validators reject.
const std::string kDate =
    R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
    R"(|([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29))";
const std::string kTime =
    R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
const std::string kLabel = "[A-Za-z0-9]([A-Za-z0-9-]{0,30}[A-Za-z0-9])?";
const std::string kOctet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
const std::map<std::string, std::string> kFormatPatterns = {
    {"date", kDate},
    {"time", kTime},
    {"date-time", kDate + "T" + kTime},
    {"email",
     R"([A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,})"},
    {"hostname", kLabel + "(\\." + kLabel + "){0,6}"},
    {"ipv4", kOctet + "(\\." + kOctet + "){3}"},
    {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"}};
/// For a `uri` with a `maxLength`, as pydantic's URLs have.
constexpr const char* kBoundedUrl =
    "[a-z]{2,10}://[A-Za-z0-9][A-Za-z0-9.-]{0,63}(:[0-9]{1,4})?(/[A-Za-z0-9._~/?&=+,;:@-]{0,255})?";

/// Below a nested `$id`, "#" means another document.
void refuse_rebased_references(const Json& value, bool rebased, bool root) {
  for (const char* name : {"$id", "id"}) {
    const bool has_id =
        !root && value.is_object() && value.contains(name) && value[name].is_string();
    rebased |= has_id && !value[name].get<std::string>().starts_with('#');
  }
  if (rebased && value.is_object() && value.contains("$ref")) {
    refuse_keyword("$ref", "cannot be followed below a nested $id");
  }
  if (!value.is_structured()) return;
  for (const Json& inner : value) refuse_rebased_references(inner, rebased, false);
}

Json take_keyword(Json& schema, const char* name) {
  Json value = schema.value(name, Json());
  schema.erase(name);
  return value;
}

int64_t count_in(const Json& schema, const char* name, int64_t otherwise) {
  if (!schema.contains(name)) return otherwise;
  return static_cast<int64_t>(std::min<double>(schema[name].get<double>(), kUnbounded));
}

bool share_no_value(const Json& one, const Json& other) {
  if ((types_of(one) & types_of(other)) == 0) return true;
  // Objects that differ only in their order are the same value.
  if (!one.contains("enum") || !other.contains("enum") || (types_of(one) & (kArray | kObject)) != 0)
    return false;
  const Json& values = one["enum"];
  return std::find_first_of(values.begin(), values.end(), other["enum"].begin(),
                            other["enum"].end()) == values.end();
}

Rewritten any_of(Json arms) {
  if (arms.empty()) return std::nullopt;
  return arms.size() == 1 ? std::move(arms[0]) : Json{{"anyOf", std::move(arms)}};
}

Rewritten rewrite_enum(const Json& schema) {
  const Types types = types_of(schema);
  for (const auto& entry : schema.items()) {
    if ((constrained_by(entry.key()) & types) == 0 || entry.key() == "format") continue;
    refuse_keyword(entry.key(), "cannot be enforced beside enum or const");
  }
  Json values = Json::array();
  for (const Json& value : schema["enum"]) {
    if ((type_of_value(value) & types) != 0) values.push_back(value);
  }
  return values.empty() ? std::nullopt : Rewritten(Json{{"enum", std::move(values)}});
}

/// XGrammar warns of a `multipleOf` that it would ignore, and a warning is a refusal.
Json rewrite_number(const Json& schema, bool whole) {
  whole |= schema.contains("multipleOf") && type_of_value(schema["multipleOf"]) == kInteger;
  Json result = {{"type", whole ? "integer" : "number"}};
  for (const auto& entry : schema.items()) {
    const std::string& name = entry.key();
    if (constrained_by(name) != kNumber) continue;
    result[name] = entry.value();
    if (!whole || name == "multipleOf" || type_of_value(entry.value()) == kInteger) continue;
    const bool up = name == "minimum" || name == "exclusiveMaximum";
    result[name] =
        up ? std::ceil(entry.value().get<double>()) : std::floor(entry.value().get<double>());
  }
  return result;
}

/// Lengths become a pattern, as XGrammar's own let control characters through.
Rewritten rewrite_string(const Json& schema, Spelling spelling) {
  const Lengths lengths{count_in(schema, "minLength", 0),
                        count_in(schema, "maxLength", kUnbounded)};
  if (lengths.least > lengths.most) return std::nullopt;
  const bool bounded = lengths.least > 0 || lengths.most < kUnbounded;
  std::string pattern = schema.value("pattern", "");
  const std::string format = schema.value("format", "");
  if (is_among(format, {"idn-email", "idn-hostname", "iri", "iri-reference", "regex", "color",
                        "host-name", "ip-address"})) {
    refuse_keyword("format", fmt::format("cannot be enforced for {}", format));
  }
  const bool built_in = is_among(format, {"duration", "ipv6", "uri", "uri-reference",
                                          "uri-template", "json-pointer", "relative-json-pointer"});
  if (built_in || kFormatPatterns.contains(format)) {
    if (!pattern.empty()) refuse_keyword("pattern", "cannot be enforced beside a format");
    if (built_in && !bounded) return Json{{"type", "string"}, {"format", format}};
    if (built_in && format != "uri")
      refuse_keyword("format", "cannot be enforced beside minLength or maxLength");
    pattern = built_in ? kBoundedUrl : kFormatPatterns.at(format);
  }
  // The caller counts these.
  if (pattern.empty() && spelling == Spelling::kXmlValue && lengths.most < kUnbounded &&
      lengths.most > std::max(lengths.least, kLongestUnrolled)) {
    return Json{{"type", "string"}, {"minLength", lengths.least}, {"maxLength", lengths.most}};
  }
  if (pattern.empty() && !bounded) return Json{{"type", "string"}};
  return Json{{"type", "string"}, {"pattern", string_matching(pattern, lengths, spelling)}};
}

class Rewriter {
 public:
  Rewriter(const Json& root, Spelling outer) : root_(root), outer_(outer) {}

  Json run() {
    Rewritten result =
        rewrite(root_, outer_ == Spelling::kJsonString ? Place::kInner : Place::kRoot);
    if (!result) refuse("no value matches the schema; correct it");
    if (!definitions_.empty()) (*result)["$defs"] = std::move(definitions_);
    return std::move(*result);
  }

 private:
  enum class Place { kRoot, kOuterValue, kInner };
  struct Definition {
    std::string name;
    bool used = false;
    bool matches_nothing = false;
  };

  const Json& resolve(const std::string& reference) const {
    std::string pointer;
    for (size_t i = 1; i < reference.size(); ++i) {
      auto byte = static_cast<unsigned char>(reference[i]);
      if (byte == '%' && i + 2 < reference.size()) {
        std::from_chars(&reference[i + 1], &reference[i + 3], byte, 16);
        i += 2;
      }
      pointer += static_cast<char>(byte);
    }
    try {
      if (reference.starts_with('#')) return root_.at(Json::json_pointer(pointer));
    } catch (const Json::exception&) {  // refused below
    }
    refuse_keyword("$ref", "points to nothing within the schema");
  }

  void count_subschema(int depth) {
    if (++subschemas_ <= kMaxSubschemas && depth <= kMaxSchemaDepth) return;
    refuse(
        "the schema's $ref and allOf expand to over {} subschemas, or over {} levels; simplify it",
        kMaxSubschemas, kMaxSchemaDepth);
  }

  /// Normalised, with `$ref` and `allOf` merged in.
  Json flattened(const Json& given, int depth = 0) {
    count_subschema(depth);
    Json schema = normalised(given);
    Json parts = take_keyword(schema, "allOf");
    if (schema.contains("$ref")) parts.push_back(resolve(take_keyword(schema, "$ref")));
    for (const Json& part : parts)
      schema = conjunction(std::move(schema), flattened(part, depth + 1));
    return schema;
  }

  /// Whatever may be recursive becomes a definition.
  Rewritten rewrite(const Json& given, Place place = Place::kInner) {
    const Json schema = normalised(given);
    const auto body = [&] {
      count_subschema(++depth_);
      Rewritten result = rewrite_flat(flattened(schema), place);
      --depth_;
      return result;
    };
    const auto has = [&](const char* name) { return schema.contains(name); };
    if (!has("$ref") && !has("allOf") && !has("anyOf") && !has("oneOf")) return body();
    const auto [entry, added] =
        known_.try_emplace({schema.dump(), place}, Definition{fmt::format("d{}", known_.size())});
    Definition& definition = entry->second;
    definition.used |= !added;
    if (added) {
      const Rewritten result = body();
      if (!result && definition.used)
        refuse_keyword("$ref", "leads to a schema that no value matches");
      definition.matches_nothing = !result;
      if (result) definitions_[definition.name] = *result;
    }
    if (definition.matches_nothing) return std::nullopt;
    return Json{{"$ref", "#/$defs/" + definition.name}};
  }

  /// Objects are told apart by a property with constants, which both must then write.
  bool keep_apart(Json& one, Json& other) {
    if (share_no_value(one, other)) return true;
    if (!one.contains("properties") || !other.contains("properties")) return false;
    const Json properties = one["properties"];
    for (const auto& entry : properties.items()) {
      const std::string& name = entry.key();
      if (!other["properties"].contains(name) ||
          !share_no_value(flattened(entry.value()), flattened(other["properties"][name]))) {
        continue;
      }
      const Json tagged = {{"type", Json::array({"object"})}, {"required", Json::array({name})}};
      for (Json* arm : {&one, &other}) *arm = conjunction(*arm, tagged);
      return true;
    }
    return false;
  }

  Rewritten rewrite_choice(Json schema, Place place) {
    const bool exclusive = schema.contains("oneOf");
    Json arms = take_keyword(schema, exclusive ? "oneOf" : "anyOf");
    for (size_t i = 0; exclusive && i < arms.size(); ++i) {
      arms[i] = conjunction(schema, flattened(arms[i]));
      for (size_t j = 0; j < i; ++j) {
        if (!keep_apart(arms[i], arms[j]))
          refuse_keyword("oneOf", "has alternatives that may overlap, which only anyOf may");
      }
    }
    Json kept = Json::array();
    for (const Json& arm : arms) {
      const Rewritten one = rewrite(
          exclusive || schema.empty() ? arm : Json{{"allOf", Json::array({schema, arm})}}, place);
      if (one) kept.push_back(*one);
    }
    return any_of(std::move(kept));
  }

  Rewritten rewrite_flat(const Json& schema, Place place) {
    if (schema.contains("anyOf") || schema.contains("oneOf")) return rewrite_choice(schema, place);
    if (schema.contains("enum")) return rewrite_enum(schema);
    Types types = types_of(schema);
    if (!schema.contains("type")) {
      types = 0;  // those that it speaks of are those that its author expects
      for (const auto& entry : schema.items()) types |= constrained_by(entry.key());
      if (types == 0) return Json::object();
    }
    Json arms = Json::array();
    const auto add = [&](const Rewritten& arm) {
      if (arm) arms.push_back(*arm);
    };
    if ((types & kNull) != 0) add(Json{{"type", "null"}});
    if ((types & kBoolean) != 0) add(Json{{"type", "boolean"}});
    if ((types & kNumber) != 0) add(rewrite_number(schema, (types & kNumber) == kInteger));
    if ((types & kString) != 0)
      add(rewrite_string(schema, place == Place::kOuterValue ? outer_ : Spelling::kJsonString));
    if ((types & kArray) != 0) add(rewrite_array(schema));
    if ((types & kObject) != 0)
      add(rewrite_object(schema, place == Place::kRoot ? Place::kOuterValue : Place::kInner));
    return any_of(std::move(arms));
  }

  Rewritten rewrite_array(const Json& schema) {
    Json result = {{"type", "array"}, {"minItems", count_in(schema, "minItems", 0)}};
    int64_t most = count_in(schema, "maxItems", kUnbounded);
    int64_t listed = 0;
    for (const Json& item : schema.value("prefixItems", Json::array())) {
      const Rewritten one = listed < most ? rewrite(item) : std::nullopt;
      if (!one) most = std::min(most, listed);
      if (!one) break;
      result["prefixItems"].push_back(*one);
      ++listed;
    }
    const Rewritten rest =
        listed < most ? rewrite(schema.value("items", Json(true))) : std::nullopt;
    if (!rest) most = listed;
    if (result["minItems"] > most) return std::nullopt;
    result["items"] = rest.value_or(false);
    if (rest && most < kUnbounded) result["maxItems"] = most;
    return result;
  }

  /// Without `additionalProperties`, an object that lists properties gets no others.
  Rewritten rewrite_object(const Json& schema, Place place) {
    const Json required = schema.value("required", Json::array());
    const Json additional = schema.value("additionalProperties", Json(true));
    Json listed = schema.value("properties", Json::object());
    bool open = listed.empty() || schema.contains("additionalProperties");
    for (const Json& name : required) {
      if (!name.is_string()) refuse_keyword("required", "holds something other than names");
      if (!listed.contains(name.get<std::string>())) listed[name.get<std::string>()] = additional;
    }
    Json properties = Json::object();
    for (const auto& entry : listed.items()) {
      const std::string& name = entry.key();
      const Rewritten value = rewrite(entry.value(), place);
      if (value) properties[name] = *value;
      if (!value && std::find(required.begin(), required.end(), name) != required.end())
        return std::nullopt;
      // XGrammar keeps other names from repeating only those that are plain ASCII.
      open &= value && Json(name).dump(-1, ' ', true).size() == name.size() + 2;
    }
    Json result = {{"type", "object"}, {"properties", properties}, {"required", required}};
    result["additionalProperties"] =
        (open ? rewrite(additional, place) : std::nullopt).value_or(false);
    add_name_rules(schema, !listed.empty(), place, result);

    const int64_t least = count_in(schema, "minProperties", 0);
    open = result["additionalProperties"] != false || result.contains("patternProperties");
    if (open && least > std::max<int64_t>(std::ssize(required), 1)) {
      refuse_keyword("minProperties", "cannot be enforced where a name could be written twice");
    }
    if (!open && least > std::ssize(properties)) return std::nullopt;
    if (least > 0) result["minProperties"] = least;
    if (schema.contains("maxProperties"))
      result["maxProperties"] = count_in(schema, "maxProperties", 0);
    return result;
  }

  void add_name_rules(const Json& schema, bool lists_names, Place place, Json& result) {
    const Json string = {{"type", Json::array({"string"})}};
    const Json names = conjunction(string, flattened(schema.value("propertyNames", Json(true))));
    const Json patterns = schema.value("patternProperties", Json::object());
    if (lists_names + patterns.size() + (names != string) > 1) {
      refuse_keyword(patterns.empty() ? "propertyNames" : "patternProperties",
                     "cannot be enforced beside other properties or rules for names");
    }
    for (const auto& entry : patterns.items()) {
      result["additionalProperties"] = false;
      if (const Rewritten value = rewrite(entry.value(), place)) {
        result["patternProperties"][string_matching(entry.key(), {}, Spelling::kJsonString)] =
            *value;
      }
    }
    if (names == string || result["additionalProperties"] == false) return;
    const Rewritten allowed = rewrite(names);
    result[allowed ? "propertyNames" : "additionalProperties"] = allowed.value_or(false);
  }

  const Json& root_;
  Spelling outer_;
  std::map<std::pair<std::string, Place>, Definition> known_;
  Json definitions_ = Json::object();
  int subschemas_ = 0;
  int depth_ = 0;
};

}  // namespace

Json enforceable(const Json& schema, Spelling outer) {
  refuse_rebased_references(schema, false, true);
  return Rewriter(schema, outer).run();
}

}  // namespace tandem::grammar
