// An input is a template, and perhaps a JSON object of its variables.

#include "tests/fuzz/target.hpp"
#include "text/jinja/evaluator.hpp"
#include "text/jinja/parser.hpp"
#include "text/json.hpp"
#include "util/utf8.hpp"

namespace tandem::fuzz {
namespace {

// Few, so that a run is quick, and work that the budget misses shows as a time-out.
constexpr size_t kSteps = 20'000;

constexpr std::string_view kVariables = R"({
  "messages": [{"role": "system", "content": " Be é. "}, {"role": "user", "content": "a\nb"},
               {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f"}}]}],
  "tools": [{"b": 1.5, "a": [true, 18446744073709551616]}]})";

}  // namespace

bool accepts(std::string_view input) {
  return passes([&] {
    const auto [source, variables] = two_parts(input, kVariables);
    utf8::require_valid(source, "the template");
    const jinja::Block program = jinja::parse(source);
    const std::string text = jinja::render(program, parse_json(variables, "it").dict(), kSteps);
    require(utf8::valid_size(text) == text.size(), "a rendering is UTF-8");
  });
}

}  // namespace tandem::fuzz
