#include "grammar/structural_tag.hpp"

#include <xgrammar/grammar.h>

#include "core/error.hpp"
#include "core/markers.hpp"
#include "grammar/json_schema.hpp"
#include "util/strings.hpp"
#include "util/utf8.hpp"

namespace tandem::grammar {
namespace {

constexpr size_t kMaxSourceBytes = size_t{256} << 10;
constexpr int kMaxJsonDepth = 64;
/// In a row, between JSON's tokens. With no limit a model can write blanks without end.
constexpr int kMaxBlanks = 24;

Json parse(const std::string& text, const char* name) try {
  return Json::parse(text, [&](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxJsonDepth)
      refuse("the {} is nested over {} deep; flatten it", name, kMaxJsonDepth);
    return true;
  });
} catch (const Json::exception& error) {
  refuse("the {} is not valid JSON: {}; correct it", name, json_problem(error.what()));
}

Json text_format(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Json regex_format(const std::string& pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }
Json optional_format(Json content) {
  return {{"type", "optional"}, {"content", std::move(content)}};
}
Json joined(const char* type, Json elements) {
  return {{"type", type}, {"elements", std::move(elements)}};
}

Json tag_format(std::string_view begin, Json content, std::string_view end) {
  return {{"type", "tag"}, {"begin", begin}, {"content", std::move(content)}, {"end", end}};
}

/// Moves each pattern that counts a negated class to `patterns`, and leaves its key as a constant.
void take_counted_patterns(Json& schema, const std::string& prefix,
                           std::map<std::string, std::string>& patterns) {
  if (!schema.is_structured() || (schema.contains("enum") && schema["enum"].is_array())) return;
  if (!schema.contains("pattern") || !schema["pattern"].is_string()) {
    for (Json& inner : schema) take_counted_patterns(inner, prefix, patterns);
    return;
  }
  const std::string pattern = schema["pattern"];
  if (pattern.find('{', pattern.find("[^")) == std::string::npos) return;
  const std::string key = prefix + std::to_string(patterns.size());
  patterns[key] = pattern;
  schema = {{"const", key}};
}

/// XGrammar prints \x with two digits, and reads as many as follow.
std::string ebnf_of(const xgrammar::Grammar& grammar) {
  const std::string printed = grammar.ToString();
  std::string ebnf;
  for (size_t at = 0; at < printed.size(); ++at) {
    ebnf += printed[at];
    if (printed[at] == '\\') ebnf += printed[++at] == 'x' ? "u00" : printed.substr(at, 1);
  }
  return ebnf;
}

/// XGrammar counts characters 300 times as fast if the closing quote is in the same rule, which it
/// never is for a pattern. So those are written into the grammar's text.
Json schema_format(Json rewritten) {
  std::map<std::string, std::string> patterns;
  take_counted_patterns(rewritten, fmt::format("{:x}x", std::hash<Json>()(rewritten)), patterns);
  if (patterns.empty()) {
    return {{"type", "json_schema"},
            {"json_schema", std::move(rewritten)},
            {"max_whitespace_cnt", kMaxBlanks}};
  }
  std::string ebnf =
      ebnf_of(xgrammar::Grammar::FromJSONSchema(rewritten.dump(), /*any_whitespace=*/true, {}, {},
                                                /*strict_mode=*/true, kMaxBlanks));
  for (const auto& [key, pattern] : patterns) {
    const std::string constant = fmt::format(R"("\"{}\"")", key);
    for (size_t at = 0; (at = ebnf.find(constant, at)) != std::string::npos;) {
      ebnf.replace(at, constant.size(), fmt::format(R"("\"" {} "\"")", as_ebnf(pattern)));
    }
  }
  if (std::ranges::any_of(
          patterns, [&](const auto& one) { return ebnf.find(one.first) != std::string::npos; })) {
    refuse_keyword("maxLength", "cannot be enforced in this place");
  }
  return {{"type", "grammar"}, {"grammar", ebnf}};
}

/// Qwen's XML parameters, or DeepSeek's DSML. XGrammar's own styles let blanks around a value be
/// part of it.
class XmlArguments {
 public:
  XmlArguments(const Json& schema, bool dsml)
      : root_(enforceable(schema, Spelling::kXmlValue)), dsml_(dsml) {}

  Json format() const {
    return alternatives(root_, [&](const Json& object) {
      if (!object.empty() && object.value("type", "") != "object")
        refuse("a tool's parameters are not an object; make them one");
      for (const char* name : {"minProperties", "maxProperties"}) {
        if (object.contains(name)) refuse_keyword(name, "cannot be enforced on XML parameters");
      }
      const Json properties = object.value("properties", Json::object());
      if (properties.empty() &&
          object.value("additionalProperties", Json::object()) == Json::object() &&
          !object.contains("propertyNames")) {
        const auto ends = dsml_ ? std::array{marker::kDsmlInvokeEnd, marker::kDsmlCallsEnd}
                                : std::array{marker::kXmlFunctionEnd, marker::kQwenCallEnd};
        return Json{{"type", "any_text"}, {"excludes", ends}};
      }
      Json parameters = Json::array({text_format("")});
      for (const auto& entry : properties.items()) {
        Json one = alternatives(entry.value(),
                                [&](const Json& value) { return parameter(entry.key(), value); });
        const Json& required = object["required"];
        const bool needed =
            std::find(required.begin(), required.end(), entry.key()) != required.end();
        parameters.push_back(needed ? std::move(one) : optional_format(std::move(one)));
      }
      return joined("sequence", std::move(parameters));
    });
  }

 private:
  Json alternatives(const Json& schema, const std::function<Json(const Json&)>& format_of,
                    int depth = 0) const {
    if (depth > kMaxJsonDepth) refuse_keyword("$ref", "leads back to itself");
    if (schema.contains("$ref")) {
      const Json::json_pointer pointer(schema["$ref"].get<std::string>().substr(1));
      return alternatives(root_[pointer], format_of, depth + 1);
    }
    if (!schema.contains("anyOf")) return format_of(schema);
    Json formats = Json::array();
    for (const Json& arm : schema["anyOf"])
      formats.push_back(alternatives(arm, format_of, depth + 1));
    return joined("or", std::move(formats));
  }

  std::string opening(const std::string& name, bool is_string) const {
    if (!dsml_) return fmt::format("{}{}>\n", marker::kXmlParameter, name);
    return fmt::format(R"({}{}" string="{}">)", marker::kDsmlParameter, name, is_string);
  }

  /// A string is written bare, and any other value as JSON.
  Json parameter(const std::string& name, Json schema) const {
    const std::string_view end_tag = dsml_ ? marker::kDsmlParameterEnd : marker::kXmlParameterEnd;
    const std::string end = fmt::format("{}{}\n", dsml_ ? "" : "\n", end_tag);
    if (schema.contains("enum")) {
      Json values = Json::array();
      for (const Json& value : schema["enum"]) {
        const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
        values.push_back(
            text_format(fmt::format("{}{}{}", opening(name, value.is_string()), text, end)));
      }
      return joined("or", std::move(values));
    }
    const std::string begin = opening(name, schema.value("type", "string") == "string");
    if (schema.contains("maxLength")) {
      // For the same speed, the tag's '<' must end the count. The line break before it may count.
      const std::string rule = fmt::format(R"(root ::= [^<]{{{},{}}} "{}\n")",
                                           schema["minLength"].get<int64_t>() + (dsml_ ? 0 : 1),
                                           schema["maxLength"].get<int64_t>(), end_tag);
      return joined("sequence",
                    Json::array({text_format(begin), {{"type", "grammar"}, {"grammar", rule}}}));
    }
    if (schema.contains("pattern")) return tag_format(begin, regex_format(schema["pattern"]), end);
    if (schema.contains("format")) {
      if (schema["format"] != "uri")
        refuse_keyword("format", "cannot be enforced on this XML parameter");
      return tag_format(begin,
                        regex_format(whole_match(R"([a-z]+://[\w.-]+(/[\w.~/?&=+,;:@-]*)?)")), end);
    }
    if (schema.value("type", "string") == "string") {
      const Json ends = dsml_ ? Json::array({end_tag}) : Json(marker::kXmlValueEnds);
      return tag_format(begin, {{"type", "any_text"}, {"excludes", ends}}, end);
    }
    if (root_.contains("$defs")) schema["$defs"] = root_["$defs"];
    return tag_format(begin, schema_format(std::move(schema)), end);
  }

  Json root_;
  bool dsml_;
};

void make_enforceable(Json& format) {
  const Json type = format.is_object() ? format.value("type", Json()) : Json();
  if (type == "json_schema") {
    const Json style = format.value("style", Json("json"));
    if ((style != "json" && style != "qwen_xml" && style != "deepseek_xml") ||
        format.value("any_order", Json(false)) != false || format.contains("excludes")) {
      refuse(
          "a structural tag's json_schema takes only the style json, qwen_xml or deepseek_xml; "
          "leave out any "
          "other style, any_order and excludes");
    }
    const Json schema = format["json_schema"];
    format = style == "json" ? schema_format(enforceable(schema))
                             : XmlArguments(schema, style == "deepseek_xml").format();
  } else if (type == "regex" && format["pattern"].is_string()) {
    format["pattern"] = whole_match(format["pattern"].get<std::string>());
  } else if (format.is_structured()) {
    for (Json& inner : format) make_enforceable(inner);
  }
}

/// Either of vLLM's two forms.
Json given_format(const Json& tag) {
  if (tag.contains("format")) return tag["format"];
  if (!tag.contains("structures") || !tag.contains("triggers") || !tag["structures"].is_array()) {
    refuse("the structural tag has no format, nor structures and triggers; add one or the other");
  }
  Json tags = Json::array();
  for (Json one : tag["structures"]) {
    if (!one.is_object()) refuse("a structure is not an object; give begin, schema and end");
    const Json content = {{"type", "json_schema"},
                          {"json_schema", one.value("schema", Json(true))}};
    one.erase("schema");
    one.update({{"type", "tag"}, {"content", content}});
    tags.push_back(std::move(one));
  }
  return {{"type", "triggered_tags"}, {"triggers", tag["triggers"]}, {"tags", std::move(tags)}};
}

Json answer_format(const Json& source) {
  if (source.contains("json"))
    return {{"type", "json_schema"}, {"json_schema", parse(source["json"], "schema")}};
  if (source.contains("regex")) return regex_format(source["regex"]);
  if (source.contains("grammar")) {
    const bool ebnf = source["grammar"].get<std::string>().find("::=") != std::string::npos;
    return {
        {"type", "grammar"}, {"grammar", source["grammar"]}, {"syntax", ebnf ? "ebnf" : "lark"}};
  }
  Json choices = Json::array();
  for (const Json& choice : source.value("choice", Json()))
    choices.push_back(text_format(choice.get<std::string>()));
  return choices.empty() ? Json() : joined("or", std::move(choices));
}

}  // namespace

std::string source_of(const StructuredOutputs& outputs, Reasoning reasoning,
                      const std::string& cache_salt) {
  Json source = Json::object();
  size_t bytes = 0;
  const auto checked = [&](const std::string& text) {
    if ((bytes += text.size() + 1) > kMaxSourceBytes) {
      refuse("the schema, grammar or choices are over {} KiB; shorten them", kMaxSourceBytes >> 10);
    }
    utf8::require_valid(text, "structured_outputs");
    return text;
  };
  for (const auto& [name, text] : {std::pair("json", &outputs.json),
                                   {"regex", &outputs.regex},
                                   {"grammar", &outputs.grammar},
                                   {"structural_tag", &outputs.structural_tag}}) {
    if (!text->empty()) source[name] = checked(*text);
  }
  for (const std::string& choice : outputs.choice) source["choice"].push_back(checked(choice));
  if (source.empty()) return {};
  if (source.size() - source.count("structural_tag") > 1) {
    refuse("the request has several of a schema, a regex, choices and a grammar; give one");
  }
  source["reasoning"] = reasoning;
  // So that no caller can tell from the time which schemas another has used.
  source["salt"] = std::hash<std::string>()(cache_salt);
  return source.dump();
}

std::string structural_tag(const std::string& source_text) {
  const Json source = Json::parse(source_text);
  Json format = answer_format(source);
  if (source.contains("structural_tag")) {
    const Json tagged = given_format(parse(source["structural_tag"], "structural tag"));
    format = format.is_null() ? tagged : joined("or", Json::array({format, tagged}));
  }
  make_enforceable(format);
  if (const Reasoning reasoning = source.at("reasoning"); reasoning != Reasoning::kNever) {
    const bool open = reasoning == Reasoning::kOpen;
    Json block =
        joined("sequence", Json::array({tag_format(open ? "" : marker::kThink,
                                                   {{"type", "any_text"}}, marker::kThinkEnd),
                                        regex_format("\\n{0,2}")}));
    format = joined("sequence", Json::array({open ? block : optional_format(block), format}));
  }
  return Json{{"type", "structural_tag"}, {"format", std::move(format)}}.dump();
}

}  // namespace tandem::grammar
