#include "grammar/schema_keywords.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "util/strings.hpp"

namespace tandem::grammar {
namespace {

constexpr Types kSchema = kObject | kBoolean;

struct Keyword {
  std::string_view name;
  Types takes;
  Types constrains = 0;
};

constexpr Keyword kKeywords[] = {
    {"$ref", kString},
    {"allOf", kArray},
    {"anyOf", kArray},
    {"oneOf", kArray},
    {"enum", kArray},
    {"type", kArray},
    {"minimum", kNumber, kNumber},
    {"maximum", kNumber, kNumber},
    {"exclusiveMinimum", kNumber, kNumber},
    {"exclusiveMaximum", kNumber, kNumber},
    {"multipleOf", kNumber, kNumber},
    {"minLength", kInteger, kString},
    {"maxLength", kInteger, kString},
    {"pattern", kString, kString},
    {"format", kString, kString},
    {"items", kSchema, kArray},
    {"prefixItems", kArray, kArray},
    {"minItems", kInteger, kArray},
    {"maxItems", kInteger, kArray},
    {"properties", kObject, kObject},
    {"required", kArray, kObject},
    {"additionalProperties", kSchema, kObject},
    {"patternProperties", kObject, kObject},
    {"propertyNames", kSchema, kObject},
    {"minProperties", kInteger, kObject},
    {"maxProperties", kInteger, kObject},
};

/// A wider type comes before a narrower.
constexpr std::pair<std::string_view, Types> kTypeNames[] = {
    {"null", kNull},     {"boolean", kBoolean}, {"number", kNumber}, {"integer", kInteger},
    {"string", kString}, {"array", kArray},     {"object", kObject}};

const Keyword* find_keyword(std::string_view name) {
  const Keyword* found = std::find_if(std::begin(kKeywords), std::end(kKeywords),
                                      [&](const Keyword& known) { return known.name == name; });
  return found == std::end(kKeywords) ? nullptr : found;
}

Types named_types(const Json& names) {
  Types types = 0;
  for (const Json& name : names) {
    const auto* found = std::find_if(std::begin(kTypeNames), std::end(kTypeNames),
                                     [&](const auto& type) { return name == type.first; });
    if (found == std::end(kTypeNames)) refuse_keyword("type", "names no type of JSON's");
    types |= found->second;
  }
  return types;
}

Json names_of_types(Types types) {
  Json names = Json::array();
  for (const auto& [name, type] : kTypeNames) {
    if ((types & type) != type) continue;
    names.push_back(name);
    types &= ~type;
  }
  return names;
}

void refuse_unenforceable(const Json& schema) {
  for (const auto& entry : schema.items()) {
    const std::string& name = entry.key();
    const Json& value = entry.value();
    if (is_among(name, {"not", "contains", "$dynamicRef", "$recursiveRef", "extends", "disallow",
                        "divisibleBy", "contentEncoding", "contentMediaType"}) ||
        (is_among(name, {"dependencies", "dependentRequired", "dependentSchemas"}) &&
         !value.empty()) ||
        (name == "uniqueItems" && value != false) ||
        (name == "if" && (schema.contains("then") || schema.contains("else")))) {
      refuse_keyword(name);
    }
  }
}

/// Moves the value, unless the schema has one under the new name.
void rename(Json& schema, const char* from, const char* to) {
  if (!schema.contains(from)) return;
  Json value = std::move(schema[from]);
  schema.erase(from);
  if (!schema.contains(to)) schema[to] = std::move(value);
}

void respell(Json& schema) {
  if (schema.contains("type") && !schema["type"].is_array())
    schema["type"] = Json::array({schema["type"]});
  if (schema.contains("const")) {
    const Json value = schema["const"];
    const Json listed = schema.value("enum", Json::array({value}));
    const bool allowed = std::find(listed.begin(), listed.end(), value) != listed.end();
    schema["enum"] = allowed ? Json::array({value}) : Json::array();
  }
  if (schema.contains("items") && schema["items"].is_array()) {
    rename(schema, "items", "prefixItems");
    rename(schema, "additionalItems", "items");
  }
  // These then apply to no fewer values.
  rename(schema, "unevaluatedItems", "items");
  rename(schema, "unevaluatedProperties", "additionalProperties");
  for (const auto& [flag, bound] :
       {std::pair("exclusiveMinimum", "minimum"), {"exclusiveMaximum", "maximum"}}) {
    if (!schema.contains(flag) || !schema[flag].is_boolean()) continue;
    const bool exclusive = schema[flag];
    schema.erase(flag);
    if (exclusive) rename(schema, bound, flag);
  }
}

Json both(const Json& one, const Json& other) {
  if (one == true || one == other) return other;
  return other == true ? one : Json{{"allOf", Json::array({one, other})}};
}

/// A property that only one lists is an additional one to the other.
Json joint_properties(const Json& one, const Json& other) {
  const auto schema_in = [](const Json& schema, const std::string& name) {
    const bool listed = schema.contains("properties") && schema["properties"].contains(name);
    return listed ? schema["properties"][name] : schema.value("additionalProperties", Json(true));
  };
  Json joint = Json::object();
  for (const Json* schema : {&one, &other}) {
    const Json properties = schema->value("properties", Json::object());
    for (const auto& entry : properties.items()) {
      joint[entry.key()] = both(schema_in(one, entry.key()), schema_in(other, entry.key()));
    }
  }
  return joint;
}

Json joint_value(const std::string& name, const Json& one, const Json& other) {
  if (one == other) return one;
  if (name == "type") return names_of_types(named_types(one) & named_types(other));
  if (name.starts_with("min") || name == "exclusiveMinimum") return std::max(one, other);
  if (name.starts_with("max") || name == "exclusiveMaximum") return std::min(one, other);
  if (is_among(name, {"items", "additionalProperties", "propertyNames"})) return both(one, other);
  if (name != "required" && name != "enum")
    refuse_keyword(name, "cannot be enforced twice on one value, as allOf or $ref asks");
  Json values = name == "required" ? one : Json::array();
  for (const Json& value : other) {
    const bool shared = std::find(one.begin(), one.end(), value) != one.end();
    if (shared == (name == "enum")) values.push_back(value);
  }
  return values;
}

}  // namespace

Types type_of_value(const Json& value) {
  if (value.is_number()) {
    return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kNumber & ~kInteger;
  }
  return named_types(Json::array({value.type_name()}));
}

Types types_of(const Json& schema) {
  Types listed = schema.contains("enum") ? 0 : kAnyType;
  for (const Json& value : schema.value("enum", Json::array())) listed |= type_of_value(value);
  return listed & (schema.contains("type") ? named_types(schema["type"]) : kAnyType);
}

Types constrained_by(std::string_view keyword) { return find_keyword(keyword)->constrains; }

void refuse_keyword(std::string_view keyword, std::string_view problem) {
  refuse("the schema's \"{}\" {}; change it, or leave it out", keyword,
         problem.empty() ? "cannot be enforced" : problem);
}

Json normalised(const Json& schema) {
  if (schema.is_boolean()) return schema == true ? Json::object() : Json{{"type", Json::array()}};
  if (!schema.is_object()) refuse("a schema is of type {}; give an object", schema.type_name());
  refuse_unenforceable(schema);
  Json respelled = schema;
  respell(respelled);
  Json result = Json::object();
  for (const auto& entry : respelled.items()) {
    const Keyword* keyword = find_keyword(entry.key());
    const Json& value = entry.value();
    if (keyword == nullptr || value.is_null()) continue;
    if ((type_of_value(value) & keyword->takes) == 0 || (keyword->takes == kInteger && value < 0)) {
      refuse_keyword(keyword->name, "has a value of the wrong kind");
    }
    result[entry.key()] = value;
  }
  return result;
}

Json conjunction(Json one, const Json& other) {
  const auto crosses = [&](const char* name, const char* neighbour) {
    if ((one.contains(name) && other.contains(neighbour)) ||
        (other.contains(name) && one.contains(neighbour))) {
      refuse_keyword(name, fmt::format("cannot be enforced in an allOf beside {}", neighbour));
    }
  };
  crosses("prefixItems", "items");
  crosses("patternProperties", "additionalProperties");
  Json properties = joint_properties(one, other);
  for (const auto& entry : other.items()) {
    const std::string& name = entry.key();
    if (name == "properties") continue;
    Json value = one.contains(name) ? joint_value(name, one[name], entry.value()) : entry.value();
    one[name] = std::move(value);
  }
  if (!properties.empty()) one["properties"] = std::move(properties);
  return one;
}

}  // namespace tandem::grammar
