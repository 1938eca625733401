// Refusals and bounds. test_jinja_conformance.py compares each construct with Jinja itself.

#include <gtest/gtest.h>

#include "tests/support/errors.hpp"
#include "text/jinja/evaluator.hpp"
#include "text/jinja/parser.hpp"
#include "text/jinja/strings.hpp"
#include "text/json.hpp"

namespace tandem::jinja {
namespace {

using test::Refuses;

std::string run(const std::string& source, std::string_view variables = "{}") {
  return render(parse(source), parse_json(variables, "variables").dict());
}

void expect_refusal(const std::string& source, std::string_view part) {
  EXPECT_THAT([&] { run(source); }, Refuses(part)) << source.substr(0, 100);
}

/// Applies `step` to `ns.x` a thousand times.
std::string iterating(const std::string& start, const std::string& step) {
  return "{% set ns = namespace(x=" + start +
         ") %}{% for i in range(1000) %}{% set ns.x = " + step + " %}{% endfor %}";
}

TEST(Jinja, RendersLoopsMacrosAndFilters) {
  const char* source =
      R"({% macro show(m) %}{{ m.role | upper }}: {{ m.content | tojson }}{% endmacro %}
{% for m in messages if m.role != 'system' %}
  {{- show(m) ~ ('' if loop.last else '\n') -}}
{% endfor %}
)";
  EXPECT_EQ(run(source, R"({"messages": [{"role": "system"}, {"role": "user", "content": "é\n"},
                                         {"role": "tool", "content": {"b": 1.0, "a": null}}]})"),
            "USER: \"é\\n\"\nTOOL: {\"b\": 1.0, \"a\": null}");
}

TEST(Jinja, RefusesWhatIsUnsupportedByNameAndLine) {
  expect_refusal("\n\n{% include 'x' %}", "line 3: the tag 'include' is not supported");
  expect_refusal("{#\n#}{{ 1 |\nwordwrap }}", "line 3: the filter 'wordwrap' is not supported");
  expect_refusal("\r\n{{ 1 is escaped }}", "line 2: the test 'escaped' is not supported");
  expect_refusal("{{ 'a'.zfill(2) }}", "line 1: the method 'zfill' is not supported");
  expect_refusal("{{ '{}'.format(2) }}", "method 'format' is not supported");
  expect_refusal("{{ '%d' % 2 }}", "with '%' is not supported");
  expect_refusal("{{ lipsum() }}", "the function 'lipsum' is not supported");
  expect_refusal("{{ '1' | int(base=2) }}", "the argument 'base' of 'int' is not supported");
  expect_refusal("{{ dict(**a) }}", "'**' is not supported");
  expect_refusal("{% for a in b recursive %}{% endfor %}", "'recursive' loops are not supported");
}

TEST(Jinja, PlacesMistakes) {
  expect_refusal("\n{% for a in b %}x\n\n", "line 2: the block that begins here has no 'endfor'");
  expect_refusal("{% if a %}\n{% endfor %}", "line 2: 'endfor' matches no open block");
  expect_refusal("\n{{ a\n\n", "line 2: a tag is never closed");
  expect_refusal("{{ '\\ud800' }}", "line 1: an escape in a string names no character");
  expect_refusal("\n{{ 'a' + user }}",
                 "line 2: cannot apply '+' to a string and the undefined 'user'");
  expect_refusal("\n{{ raise_exception('no') }}", "line 2: the template raises \"no\"");
}

TEST(Jinja, BoundsDepth) {
  for (const char* opener : {"(", "[", "not ", "-", "f(", "1 if 1 else "}) {
    expect_refusal("{{ " + repeat(opener, 10'000) + "1 }}", "nest more than");
  }
  expect_refusal("{{ 1" + repeat(" + 1", 10'000) + " }}", "nests more than");
  expect_refusal(repeat("{% if 1 %}", 10'000), "nest more than");
  expect_refusal("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nest more than");
  expect_refusal("{% macro f(a=f()) %}{% endmacro %}{{ f() }}", "nest more than");
  expect_refusal(iterating("[]", "[ns.x]"), "nest more than");
  expect_refusal(iterating("{}", "{'a': ns.x.get}"), "nest more than");
}

TEST(Jinja, BoundsSize) {
  expect_refusal(iterating("'a'", "ns.x ~ ns.x"), "grows past 64 MiB");
  expect_refusal(iterating("[]", "[ns.x, ns.x]"), "grows past 64 MiB");
  expect_refusal("{{ 'ab' * 2 ** 62 }}", "grows past 64 MiB");
  expect_refusal("{{ [1] * 2 ** 62 }}", "grows past 64 MiB");
  expect_refusal("{% set a = 'a' * 99999 %}{% for i in a %}{{ a }}{% endfor %}", "grows past");
  expect_refusal("{{ range(10 ** 9) }}", "more than 100000 items");
  expect_refusal("{{ 2 ** 64 }}", "does not fit 64 bits");
}

TEST(Jinja, BoundsWork) {
  expect_refusal(
      "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
      "takes more than");
}

TEST(Jinja, ChargesForWorkOnALargeValueThatGivesASmallOne) {
  const auto rendering = [](const std::string& expression) {
    const std::string source = "{% set big = '0' * 50000 %}{% set held = [big] %}" +
                               ("{% for i in range(2) %}{% set x = " + expression) +
                               " %}{% endfor %}";
    return [source] { render(parse(source), {}, /*max_steps=*/2'000); };
  };
  EXPECT_NO_THROW(rendering("held | length")());
  for (const char* expression :
       {"{big: 1}", "dict([[big, 1]])", "held | replace('0', '')", "'0'.startswith((big,))",
        "1 | tojson(separators=(big, big))", "[[1]] | map(attribute=big)", "big.count('0')"}) {
    EXPECT_THAT(rendering(expression), Refuses("more than 2000 steps")) << expression;
  }
  // Given once, and read for each item.
  const Block mapping = parse("{{ range(100) | map('trim', 'a' * 2000) | list }}");
  EXPECT_THAT([&] { render(mapping, {}, 5'000); }, Refuses("more than 5000 steps"));
}

TEST(Jinja, BoundsNamesAndArguments) {
  EXPECT_EQ(run("{{ " + repeat("a", 256) + " }}"), "");
  expect_refusal("{{ " + repeat("a", 257) + " }}", "line 1: a name is over 256 bytes");
  EXPECT_EQ(run("{{ dict(" + repeat("a=1,", 128) + ") }}"), "{'a': 1}");
  expect_refusal("{{ dict(" + repeat("a=1,", 129) + ") }}", "more than 128 arguments");
}

TEST(Jinja, GathersAndPassesValuesInLinearWork) {
  const Block program = parse(
      "{% macro first(items) %}{{ items[0] }}{% endmacro %}{% set all = range(5000) %}"
      "{% set ns = namespace(text='', items=[]) %}{% for i in all %}"
      "{% set ns.text = ns.text + 'abcdefgh' + first(all) %}{% set ns.items = ns.items + [i] %}"
      "{% endfor %}{{ ns.text | length }} {{ ns.items == all }}");
  EXPECT_EQ(render(program, {}, /*max_steps=*/50 * 5'000), "45000 True");
}

TEST(Jinja, AValueThatGrowsIsUnchangedWhereItWasKept) {
  EXPECT_EQ(run("{% set ns = namespace(x='a' ~ 'b') %}{% set kept = ns.x %}"
                "{% set ns.x = ns.x + 'c' %}{% set ns.x = ns.x + '-' + ns.x %}"
                "{% set ns.y = ns.x + '!' %}{{ kept }} {{ ns.x }} {{ ns.y }}"),
            "ab abc-abc abc-abc!");
  EXPECT_EQ(run("{% for i in 'ab' %}{{ 'x' + i }}{{ [1] + [i] }}{% endfor %}"),
            "xa[1, 'a']xb[1, 'b']");
}

TEST(Jinja, EveryTruncationOfATemplateRendersOrIsRefused) {
  const std::string source =
      R"({#- c #}{% raw %}{{{% endraw %}{% set a, b = {'k': [1.5e1, "\x41\u00e9\7"]}, 2 -%})"
      R"({% for x in a.k[::-1] if x is not none %}{{ x | default(b, boolean=true) }}{% endfor %})";
  EXPECT_EQ(run(source), "{{Aé\a15.0");
  for (size_t size = 0; size < source.size(); ++size) {
    try {
      run(source.substr(0, size));
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("line 1: "));
    }
  }
}

}  // namespace
}  // namespace tandem::jinja
