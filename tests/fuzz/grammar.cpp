// An input is a JSON schema, a structural tag or else a regex. Compiling, which is XGrammar's and
// runs in a child, is left out: this is for the readers before it.

#include <nlohmann/json.hpp>

#include "grammar/json_schema.hpp"
#include "grammar/structural_tag.hpp"
#include "tests/fuzz/target.hpp"
#include "util/utf8.hpp"

namespace tandem::fuzz {

bool accepts(std::string_view input) {
  const std::string text(input);
  const auto read = [](const StructuredOutputs& outputs) {
    try {
      const std::string tag =
          grammar::structural_tag(grammar::source_of(outputs, Reasoning::kOpen, ""));
      require(nlohmann::json::accept(tag), "a structural tag is JSON");
    } catch (const Error&) {
      throw;
    } catch (const std::runtime_error&) {  // XGrammar's own
      throw Error(ErrorKind::kInput, "XGrammar refuses it; change it");
    }
  };
  if (text.empty()) return false;
  if (!text.starts_with('{')) {
    return passes([&] {
      read({.regex = text});
      const std::string pattern =
          grammar::string_matching(text, {1, 40}, grammar::Spelling::kJsonString);
      require(utf8::valid_size(grammar::as_ebnf(pattern)) >= pattern.size(),
              "a rule is whole characters");
    });
  }
  const std::string xml =
      R"({"format": {"type": "json_schema", "style": "qwen_xml", "json_schema": )" + text + "}}";
  passes([&] { read({.structural_tag = xml}); });
  return passes([&] { read({.structural_tag = text}); }) || passes([&] { read({.json = text}); });
}

}  // namespace tandem::fuzz
