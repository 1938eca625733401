"""What each schema, regex and grammar lets through, over a vocabulary of single bytes."""

import json
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest

from tests.support.command import BUILD

SUITE = Path("/usr/share/json-schema-test-suite/tests")
MAY_OPEN, OPEN = 1, 2


@pytest.fixture(scope="module")
def ask():
    program = BUILD / "tests" / "bin" / "grammar_driver"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:

        def call(texts=(), samples=0, **fields):
            for name in {"json", "structural_tag"} & set(fields):
                if not isinstance(fields[name], str):
                    fields[name] = json.dumps(fields[name])
            driver.stdin.write(
                json.dumps({"texts": texts, "samples": samples, **fields}).encode() + b"\n"
            )
            driver.stdin.flush()
            return json.loads(driver.stdout.readline())

        yield call


def spelled(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.skipif(not SUITE.exists(), reason="needs Debian's json-schema-test-suite")
@pytest.mark.parametrize("draft", [3, 4, 6, 7])
def test_no_invalid_instance_passes_a_schema_that_is_accepted(ask, draft):
    validator = getattr(jsonschema, f"Draft{draft}Validator")
    schemas = accepted = valid = valid_passed = 0
    for file in sorted((SUITE / f"draft{draft}").rglob("*.json")):
        for case in json.loads(file.read_text()):
            schemas += 1
            texts = [spelled(test["data"]) for test in case["tests"]]
            reply = ask(texts, samples=8, json=case["schema"])
            if "refused" in reply:
                continue
            accepted += 1
            for test, matched in zip(case["tests"], reply["matched"], strict=True):
                assert test["valid"] or not matched, (file.name, case["schema"], test)
                valid += test["valid"]
                valid_passed += matched
            for sample in reply["samples"]:
                validator(case["schema"]).validate(json.loads(sample))
    print(f"draft {draft}: {accepted} of {schemas} schemas, {valid_passed} of {valid} valid")
    assert accepted > schemas / 2


def an_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def text(**rules):
    return {"type": "string", **rules}


ANIMALS = {
    "Cat": an_object(lives={"type": "integer", "minimum": 1, "maximum": 9}),
    "Pack": an_object(members={"type": "array", "maxItems": 2, "items": {"$ref": "#"}}),
}
for name, animal in ANIMALS.items():
    animal["properties"] = {"kind": {"const": name, "default": name}} | animal["properties"]

# Each with instances that must pass.
ENFORCED = {
    "lengths": (text(minLength=2, maxLength=4), ["ab", "é/😀a"]),
    "not empty": (text(minLength=1), ['a"\n\\']),
    "counted among others": (text(pattern="^(a|)[^b]{2,200}$|^()é$"), ["acc", "é"]),
    "digits after accents": (
        an_object(a={"const": "Québec"}, b=text(pattern="^[0-9 -\x7f]{20,30}$")),
        [{"a": "Québec", "b": "0" * 20}],
    ),
    "counted beside others": (
        an_object(
            a=text(maxLength=30),
            b=text(format="date"),
            c=text(format="uri"),
            d={"minimum": 0.5},
            e={"multipleOf": 7},
            f={},
        ),
        [],
    ),
    "dot": (text(pattern="^.{3}$"), ["a.é"]),
    "classes": (text(pattern=r"^[^a-z\s]\W\S[\^_][\x00-\x20]$"), ['A"\\^\t']),
    "prefix": (text(pattern="^https?://"), ["https://a.b"]),
    "anchored branches": (text(pattern="^a$|^(?P<n>b)+$"), ["a", "bb"]),
    "pattern and lengths": (text(pattern="^x[a-c]+$", minLength=3, maxLength=4), ["xab", "xabc"]),
    "date": (text(format="date"), ["2024-02-29", "1999-12-31"]),
    "url": (text(format="uri", minLength=1, maxLength=2083), ["https://a.org/b?c=1"]),
    "formats": (
        an_object(**{f: text(format=f) for f in ("email", "ipv4", "ipv6", "uuid", "date-time")}),
        [],
    ),
    "numbers": ({"type": "number", "exclusiveMinimum": -0.5, "maximum": 2.25}, [0, 2.25]),
    "fractional bounds": ({"type": "integer", "minimum": 0.5, "exclusiveMaximum": 2.5}, [1, 2]),
    "multiples": ({"type": "number", "multipleOf": 3, "minimum": 0, "maximum": 20}, [18]),
    "enum of a type": ({"type": "string", "enum": ["a/b", 1, None]}, ["a/b"]),
    "no type": ({"maxLength": 1}, ["a"]),
    "unlisted but required": (
        {"required": ["a"], "additionalProperties": {"type": "null"}},
        [{"a": None}],
    ),
    "forbidden property": (
        {"properties": {"a": False, "b": {"type": "null"}}, "additionalProperties": True},
        [{}],
    ),
    "map": (
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "boolean"}},
        [{"b": True}],
    ),
    "named by pattern": ({"patternProperties": {"^x.$": {"type": "null"}}}, [{"x1": None}]),
    "tuple": (
        {"prefixItems": [{"type": "null"}, text(maxLength=1)], "minItems": 2, "maxItems": 2},
        [[None, "a"]],
    ),
    "any array": ({"type": "array", "maxItems": 2}, [[1, {"a": []}]]),
    "allOf": (
        {
            "allOf": [
                an_object(a={"type": "integer", "minimum": 3}),
                an_object(a={"maximum": 4}, b={"const": 1}),
            ]
        },
        [{"a": 4, "b": 1}],
    ),
    "beside $ref": (
        {
            "$ref": "#/$defs/a%20b",
            "maximum": 2,
            "$defs": {"a b": {"type": "integer", "minimum": 1}},
        },
        [2],
    ),
    "beside anyOf": (
        {
            "properties": {"a": {"const": 1}, "b": {"const": 2}},
            "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        [{"b": 2}],
    ),
    "tagged union": (
        {"$defs": ANIMALS, "oneOf": [{"$ref": f"#/$defs/{name}"} for name in ANIMALS]},
        [{"kind": "Pack", "members": [{"kind": "Cat", "lives": 9}]}],
    ),
    "keywords as names": (
        an_object(**{"not": {"const": {"if": 1}}, "é": {"type": ["null", "boolean"]}}),
        [{"not": {"if": 1}, "é": None}],
    ),
    "asks for nothing": (
        {"items": {"type": "null"}, "uniqueItems": False, "if": {}, "x-vendor": 1},
        [[None]],
    ),
}


@pytest.mark.parametrize(("schema", "instances"), ENFORCED.values(), ids=ENFORCED)
def test_random_answers_are_valid(ask, schema, instances):
    compact = [json.dumps(one, ensure_ascii=False, separators=(",", ":")) for one in instances]
    reply = ask(compact, samples=60, json=schema)
    assert reply.get("matched") == [True] * len(instances), reply
    assert len(reply["samples"]) >= 20
    validator = jsonschema.Draft202012Validator
    for sample in reply["samples"]:
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(sample))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"not": {"type": "null"}}, '"not"'),
        ({"if": {}, "then": {}}, '"if"'),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"dependentSchemas": {"a": {}}}, "dependentSchemas"),
        (an_object(a={"items": {"uniqueItems": True}}), "uniqueItems"),
        ({"contains": {}}, "contains"),
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"type": "integer", "multipleOf": 2, "minimum": 0}, "multipleOf"),
        (text(pattern="^(ab)+$", maxLength=3), "maxLength"),
        (text(pattern="^(?=a)a$"), "pattern has a lookaround"),
        (text(pattern="a", format="date"), "pattern"),
        ({"allOf": [text(pattern="a"), text(pattern="b")]}, "allOf"),
        ({"$ref": "other.json"}, "$ref"),
        ({"$ref": "#"}, "$ref"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"minProperties": 2}, "minProperties"),
        ({"properties": {"a": {}}, "patternProperties": {"a": {}}}, "patternProperties"),
        ({"enum": ["ab"], "maxLength": 1}, "maxLength"),
        ({"type": "text"}, '"type"'),
        ({"minLength": "1"}, "minLength"),
        (False, "no value matches"),
        ("{", "not valid JSON"),
        ("[" * 100 + "]" * 100, "nested over 64"),
        ({"description": "a" * 300_000}, "over 256 KiB"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(ask, schema, named):
    assert named in ask(json=schema)["refused"]


@pytest.mark.parametrize(
    "regex",
    [r"^a.c$|\d{2,}x{,2}", r"[\^-a][\x01-\x09A-F]{3}\.", r"(é|[^\x00-\u07ff]){2}", "a{b}]|"],
)
def test_a_regex_means_what_it_does_in_python(ask, regex):
    samples = ask(samples=100, regex=regex)["samples"]
    assert len(samples) == 100
    assert [sample for sample in samples if not re.fullmatch(regex, sample)] == []


@pytest.mark.parametrize(
    "regex", ["(a", "a)", "[a", "*", r"(a)\1", r"\bword", "a^b", "(?i)a", "[b-a]"]
)
def test_a_wrong_regex_is_refused(ask, regex):
    assert ask(regex=regex)["refused"].startswith("the regex has ")


@pytest.mark.parametrize(
    "form",
    [
        {"choice": ["a.", 'éa"']},
        {"grammar": 'root ::= "a." | "éa\\""'},
        {"grammar": 'start: "a." | other\nother: "éa\\""'},
    ],
)
def test_choices_and_grammars(ask, form):
    assert set(ask(samples=30, **form)["samples"]) == {"a.", 'éa"'}


def test_a_wrong_grammar_is_refused_with_the_cause(ask):
    assert "missing" in ask(grammar="root ::= missing")["refused"]


def test_the_form_applies_after_reasoning(ask):
    texts = ["a", "<think>b</think>\n\na", "b</think>a", "<think>a", "<think></think>b"]
    assert ask(texts, choice=["a"])["matched"] == [True, False, False, False, False]
    assert ask(texts, choice=["a"], reasoning=MAY_OPEN)["matched"] == [
        True,
        True,
        False,
        False,
        False,
    ]
    assert ask(texts, choice=["a"], reasoning=OPEN)["matched"] == [False, True, True, False, False]


def test_blanks_are_limited(ask):
    assert ask([f"[{' ' * n}]" for n in (24, 100)], json={"type": "array"})["matched"] == [
        True,
        False,
    ]


def test_schemas_within_a_structural_tag_are_screened_too(ask):
    def tag(schema):
        return {
            "triggers": ["<f"],
            "structures": [{"begin": "<f>", "schema": schema, "end": "</f>"}],
        }

    texts = ["a <f>1</f> b", "a <f>2</f>"]
    assert ask(texts, structural_tag=tag({"const": 1}))["matched"] == [True, False]
    assert '"not"' in ask(structural_tag=tag({"not": {}}))["refused"]


def test_dsml_parameters_say_whether_they_are_strings(ask):
    schema = an_object(
        a=text(minLength=1, maxLength=20), b={"type": ["integer", "string"]}, c={"enum": ["x", 1]}
    )
    schema["required"] = ["a"]
    tag = {"format": {"type": "json_schema", "style": "deepseek_xml", "json_schema": schema}}

    def call(**values):
        return "".join(
            f'<｜DSML｜parameter name="{name}" string="{str(isinstance(value, str)).lower()}">'
            f"{value}</｜DSML｜parameter>\n"
            for name, value in values.items()
        )

    good = [call(a="a" * 20, b=1, c="x"), call(a="\n", b="<p>", c=1)]
    bad = [
        call(a=""),
        call(a="a" * 21),
        call(a=1),
        call(b=1),
        call(a="a", b=1.5),
        call(a="a", c="1"),
    ]
    assert ask(good + bad, structural_tag=tag)["matched"] == [True] * 2 + [False] * 6


def test_xml_parameters_are_bare_strings_or_json(ask):
    schema = an_object(
        a=text(maxLength=2), b={"type": ["integer", "null"]}, c=text(), d={"enum": ["x", 1]}
    )
    schema["properties"]["e"] = text(minLength=1, maxLength=20)
    schema["required"] = ["a", "b"]
    tag = {"format": {"type": "json_schema", "style": "qwen_xml", "json_schema": schema}}

    def call(**values):
        return "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())

    good = [call(a='"\\', b=1, e="é\n" * 9), call(a="", b="null", c='<p>"\n', d="x")]
    bad = [call(a="abc", b=1), call(a="a"), call(a="a", b="x"), call(a="a", b=1, d='"x"')]
    bad += [call(a="a", b=1, e=value) for value in ("", "a" * 21)]
    assert ask(good + bad, structural_tag=tag)["matched"] == [True] * 2 + [False] * 6
