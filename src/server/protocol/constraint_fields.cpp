#include "server/protocol/constraint_fields.hpp"

#include "server/protocol/api_error.hpp"
#include "server/protocol/call_grammar.hpp"
#include "util/strings.hpp"

namespace tandem::server {
namespace {

constexpr const char* kAnyObject = R"({"type": "object"})";

/// Clients send a schema or a tag as an object, or as its text.
std::string json_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : to_text(value);
}

class FormatReader {
 public:
  /// `kind` is the name that vLLM's structured_outputs has for it.
  void read(const Fields& owner, const char* name, std::string_view kind) {
    const Json* given = owner.find(name);
    // An empty schema still asks for JSON.
    if (given == nullptr || (asks_nothing(*given) && !(kind == "json" && given->is_object())))
      return;
    claim(owner.path_of(name));
    if (kind == "json") outputs_.json = json_text(*given);
    if (kind == "json_object") outputs_.json = kAnyObject;
    if (kind == "structural_tag") outputs_.structural_tag = json_text(*given);
    if (kind == "regex") outputs_.regex = owner.required_text(name);
    if (kind == "grammar") outputs_.grammar = owner.required_text(name);
    if (kind != "choice") return;
    for (const Json& choice : owner.array(name)) {
      if (!choice.is_string()) refuse_field(field_, "holds {}; give strings", shown(choice));
      outputs_.choice.push_back(choice.get<std::string>());
    }
  }

  void read_response_format(const Fields& body) {
    const Json* given = body.find("response_format");
    if (given == nullptr || asks_nothing(*given)) return;
    const Fields format = body.object("response_format");
    const std::string type = format.required_text("type");
    if (type == "text") return;
    claim("response_format");
    if (type == "json_object") {
      outputs_.json = kAnyObject;
    } else if (type == "json_schema") {
      outputs_.json = json_text(format.object("json_schema").require("schema"));
      if (outputs_.json.empty())
        refuse_field("response_format", "has an empty schema; give an object");
    } else if (type == "structural_tag") {
      outputs_.structural_tag = to_text(*given);
    } else {
      refuse_field("response_format.type",
                   "is {}; give text, json_object, json_schema or structural_tag", shown(type));
    }
  }

  StructuredOutputs take() { return std::move(outputs_); }

 private:
  void claim(const std::string& field) {
    if (!field_.empty()) refuse_field(field, "cannot be used beside {}; give one of them", field_);
    field_ = field;
  }

  StructuredOutputs outputs_;
  std::string field_;
};

Json schema_of_arguments(const Fields& function) {
  const Json* given = function.find("parameters");
  if (given == nullptr) return {{"type", "object"}, {"additionalProperties", false}};
  function.object("parameters");
  Json schema = *given;
  schema["type"] = "object";
  return schema;
}

}  // namespace

StructuredOutputs read_format(const Fields& body) {
  FormatReader reader;
  reader.read_response_format(body);
  const Fields outputs = body.object("structured_outputs");
  for (const char* kind : {"json", "json_object", "regex", "choice", "grammar", "structural_tag"}) {
    reader.read(outputs, kind, kind);
  }
  for (const char* name :
       {"whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"}) {
    const Json* given = outputs.find(name);
    if (given != nullptr && !asks_nothing(*given))
      refuse_field(outputs.path_of(name), "is not supported; leave it out");
  }
  for (const auto& [name, kind] : {std::pair("guided_json", "json"),
                                   {"json_schema", "json"},
                                   {"guided_regex", "regex"},
                                   {"regex", "regex"},
                                   {"guided_choice", "choice"},
                                   {"guided_grammar", "grammar"},
                                   {"ebnf", "grammar"},
                                   {"grammar", "grammar"},
                                   {"structural_tag", "structural_tag"}}) {
    reader.read(body, name, kind);
  }
  return reader.take();
}

CallSyntax read_tool_choice(const Fields& body, const Dialect& dialect,
                            StructuredOutputs& outputs) {
  const Json* given = body.find("tool_choice");
  const Json choice = given == nullptr || asks_nothing(*given) ? Json("auto") : *given;
  if (choice == "none") return {};
  const bool named = choice.is_object() && choice.contains("function");
  if (!named && choice != "auto" && choice != "required") {
    refuse_field("tool_choice",
                 R"(is {}; give "auto", "none", "required" or a function's name in an object)",
                 shown(choice));
  }
  const bool forced = choice != "auto";
  const std::string only =
      named ? body.object("tool_choice").object("function").required_text("name") : "";

  Json parameters = Json::object();
  std::vector<CallableTool> tools;
  bool strict = false;
  body.for_each("tools", [&](const Fields& tool) {
    if (tool.text("type").value_or("function") != "function") return;  // refused with the prompt
    const Fields function = tool.object("function");
    const std::string name = function.required_text("name");
    if (parameters.size() == kMaxJsonKeys)
      refuse_field("tools", "holds over {}; send fewer", kMaxJsonKeys);
    parameters[name] =
        function.find("parameters") != nullptr ? function.require("parameters") : Json();
    const bool exact = forced || function.flag("strict").value_or(false);
    strict |= exact;
    if (!named || name == only)
      tools.push_back({name, exact ? schema_of_arguments(function) : Json::parse(kAnyObject)});
  });
  if (forced && tools.empty())
    refuse_field("tool_choice", "is {}, but tools has no such function; add it", shown(choice));
  if (tools.empty()) return {};
  const bool known = dialect.tool_format != ToolFormat::kNone;
  if (!known && !forced) {
    refuse_field(
        "tools",
        "cannot be used, as this model's chat template writes calls in none of Qwen's, "
        "DeepSeek's and Llama's formats; leave them out, or force a call with tool_choice");
  }
  const ToolFormat format = known ? dialect.tool_format : ToolFormat::kQwen;
  const bool several = !named && body.flag("parallel_tool_calls").value_or(true);
  if (forced) outputs = {};
  if (outputs.structural_tag.empty() && (forced || !outputs.empty())) {
    outputs.structural_tag = only_calls(tools, format, several);
  } else if (strict) {
    if (!outputs.empty())
      refuse_field("tools", "cannot be strict beside a structural tag; put the calls in the tag");
    outputs.structural_tag = text_and_calls(tools, format);
  }
  return {format, std::make_shared<Json>(std::move(parameters))};
}

}  // namespace tandem::server
