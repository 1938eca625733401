"""Each construct of the Jinja subset against Jinja itself, set up as transformers sets it up."""

import itertools
import random

import pytest
from text_support import Refused
from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "s": " Héllo, wörld 世界!\n",
    "odd": 'it\'s "q" \\ \t\x00\x7f\xa0\u2028😊\U000e0001',
    "n": [3, 1, 2],
    "d": {"b": 1, "a": [True, None, 2.5], "C": {}, "items": "key"},
    "floats": [0.0, -0.0, 1.0, 0.1, 1e15, 1e16, 1.5e300, 1e-4, 1e-5, 123456.789, 2**70, -(2**63)],
    "people": [
        {"name": "bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "Al", "age": 30, "pet": {"kind": "dog"}, "admin": True},
        {"name": "Cy", "age": 4, "pet": {}},
    ],
}

EXPRESSIONS = r"""
s, odd, n, d, floats, people, (1,), (), [missing], none, True
'a' "b" '\n\t\x41\u00e9\U0001F60A\101\q\'', 1_000, 1.5e3, 2E-2, {'a': {'b': 1}}, {1: 2, none: 3,}
1 + 2 * 3 - 4 / 8, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, -7 // 2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, +1
1 ~ 2 * 3 ~ none ~ missing, 'ab' * 2, 2 * [1], n + n, -n[0] | abs
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0 == true, [1, 2] < [1, 3], 'é' > 'z', (1, 2) == [1, 2]
not 1 == 2, not missing, 0 or '' or 'x', 1 and [] and 2, 1 if 0 else 2 if 0 else 3, (1 if 0) ~ ''
'ö' in s, 'x' not in s, 1 in n, 'a' in d, 1 in missing, missing in n, missing == missing
s[1], s[-2], s[2:9], s[::-1], s[-3::-2], n[5:], n[-9:2], n[::2], n[1:-1], n[7], n.0, n[true]
d.a, d['a'][2], d.a.0, d.x, d['items'], d.items is defined, d['keys'] is defined, none.x, s.x
s.strip(), s.lstrip(' Hé'), s.rstrip('\n!界'), s.split(), s.split(', '), s.split(none, 1)
s.rsplit(none, 1), 'a,b,,c'.rsplit(',', 1), 'aaa'.rsplit('aa'), ''.split(','), ''.split()
'a,b,c'.split(sep=',', maxsplit=1), 'a\r\nb\n\nc\u2028'.splitlines(), '-'.join(['a', 'b'])
s.startswith(' H'), s.endswith(('x', '\n')), s.find('世'), s.find('z'), s.count('l')
s.replace('l', 'L'), s.replace('l', '', 2), 'é世'.replace('', '-'), s.removeprefix(' H')
s.upper(), s.lower(), s.title(), 'ßA b'.capitalize(), 'ΟΔΟΣ İ'.lower(), 'aß'.upper()
d.get('b'), d.get('x'), d.get('x', 1), d.keys() | list, d.values() | list, d.items() | list
d | tojson, odd | tojson, floats | tojson, odd | tojson(ensure_ascii=true), {1: 2} | tojson
d | tojson(indent=2), d | tojson(indent=0), [[], {}] | tojson(indent='\t')
d | tojson(separators=(',', ':'), sort_keys=true)
missing | default('x'), none | default('x'), '' | d('x', true), missing | default
"it's a-b (c)" | title, s | capitalize, s | trim, 'xax' | trim('x'), none | trim, n | string
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('> ', blank=true)
' 12 ' | int, '1.9' | int, 'x' | int(7), -2.7 | int, none | int, '1e3' | float, -2 | abs
s | length, d | count, missing | length, s | first, n | last, d | first, [] | first, 'ab' | list
n | reverse | list, s | reverse, n | sort, n | sort(reverse=true), n | min, n | max, n | sum
people | sort(attribute='name') | map(attribute='name') | join('/'), people | join(',', 'age')
people | sort(true, attribute='age') | map(attribute='name') | list, people | max(attribute='age')
people | map(attribute='pet.kind', default='-') | map('upper') | list, n | map('string') | join
people | selectattr('admin') | list, people | rejectattr('age', 'equalto', 30) | list
people | selectattr('admin', 'undefined') | selectattr('age', '>', 5) | list, none | select | list
n | select('odd') | list, n | reject('in', [1]) | list, [0, 1, ''] | select | list
['a', 'A', 'b', 1, 1] | unique | list, d | dictsort, d | items | list, missing | items | list
'y' if [] | select else 'n', s | replace('l', 1, 1), people | sum('age', 1)
('<' + '>' | safe + odd + '&') ~ '<' ~ '>' | safe
4 is even, 9 is divisibleby 3, 1 is in n, 1 is not eq(2), none is sameas none, 1 is sameas true
range(3) | list, range(1, 9, 3) | list, range(3, 0, -1) | list, dict(a=1), dict(d, b=2)
strftime_now('%Y') | length
""".strip().splitlines()

STATEMENTS = r"""
{% for x in n %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0] }}{% endfor %}
{% for x in n %}{{ loop.first, loop.last, loop.length, loop.previtem, loop.nextitem }}{% endfor %}
{% for x in n if x > 1 %}{{ x }}{{ loop.last }}{% else %}none{% endfor %}
{% for x in missing %}{% else %}none{% endfor %}{% for x in n %}{% break %}{% else %}!{% endfor %}
{% for k, v in d | items %}{{ k }}={{ v }}{% endfor %}
{% for (a, b), c in [('xy', 1)] %}{{ b }}{% endfor %}
{% for x in n %}{% if x == 1 %}{% continue %}{% endif %}{{ x }}{% endfor %}
{% for x in n %}{% for y in n %}{{ y }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}
{% set t = 0 %}{% for x in n %}{{ t }}{% set t = t + x %}{{ t }}{% endfor %}{{ t }}{{ x }}
{% for x in n %}{% if loop.first %}{% set t = 1 %}{% endif %}[{{ t }}]{% endfor %}
{% set o = namespace(t=0) %}{% for x in n %}{% set o.t = o.t + x %}{% endfor %}{{ o['t'], o.u }}
{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}{{ b }}{% set n = n[1:] %}{{ n }}
{% set t %} a{{ 1 }} {% set u = 1 %}{% endset %}[{{ t }}{{ u }}]
{% set t | trim | upper %} b {% endset %}{{ t }}
{% filter upper | replace('A', '_') %}ab{% endfilter %}
{% generation %}g{% set u = 1 %}{% endgeneration %}{{ u }}
{% if 0 %}a{% elif none %}b{% elif n %}c{% else %}d{% endif %}
{% if 0 %}{{ 1 | nonsense }}{% endif %}
{% macro f(a, b=a ~ '!', c=3) %}{{ a, b, c }}{% endmacro %}{{ f(1), f(1, c=5), f() }}
{% macro f(k) %}{{ k }}{% if k %}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(40) }}
{% macro f() %}{{ t }}{{ x }}{% set t = 2 %}{% endmacro %}{% for x in n %}{{ f() }}{% endfor %}
{% macro f() %}{{ t }}{% endmacro %}{% set t = 1 %}{{ f() }}{% set t = 2 %}{{ f() }}
{% macro f(a) %}{% macro g() %}{{ a }}{% endmacro %}{{ g() }}{% endmacro %}{{ f(7) }}
{% raw %}{{ a }} {% if %}{% endraw %}{# {{ b }} #}{{ '}}' }}{{ {'a': {'b': 1}} }} { } %}
""".strip().splitlines()

FAILURES = """
{{ missing.x }}
{{ missing + 'a' }}
{{ 'a' + none }}
{{ 'a' + d }}
{{ 'a' in none }}
{{ 1 / 0 }}
{{ 1 < 'a' }}
{{ missing | tojson }}
{{ none | length }}
{{ n.append(1) }}
{{ d.update(a=1) }}
{{ raise_exception('no') }}
{% for x in none %}{% endfor %}
{% set a, b = n %}
{% set d.x = 1 %}
{% macro f() %}{% endmacro %}{{ f(1) }}
{% if 1 %}
{% endif %}
{% break %}
{{ 1 + }}
{{ 'a }}
{{ (1 }}
""".strip().splitlines()


def reference(template):
    return _compile_jinja_template(template).render(VARIABLES)


def ours(driver, template):
    return driver.ask(template=template, variables=VARIABLES)["text"]


@pytest.mark.parametrize("template", ["{{ " + e + " }}" for e in EXPRESSIONS] + STATEMENTS)
def test_construct(driver, template):
    assert ours(driver, template) == reference(template)


@pytest.mark.parametrize("template", FAILURES)
def test_both_fail(driver, template):
    with pytest.raises(Exception):  # noqa: B017 (Python's own errors pass through Jinja)
        reference(template)
    with pytest.raises(Refused, match="^line 1: "):
        ours(driver, template)


def test_every_type_test(driver):
    values = ["missing", "none", "true", "false", "0", "1.0", "s", "n", "d", "(1,)", "n | select"]
    tests = "defined undefined none string mapping boolean true false integer float number"
    for value, test in itertools.product(values, [*tests.split(), "iterable", "sequence"]):
        template = f"{{{{ {value} is {test} }}}}"
        assert ours(driver, template) == reference(template), template


def test_white_space_control(driver):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "\xa0", "x"], k=rng.randint(0, 3)))

    def tag(mark, inside, signs=("", "", "-", "+")):
        return f"{text()}{{{mark}{rng.choice(signs)} {inside} {rng.choice(signs)}{mark}}}"

    for _ in range(500):
        parts = [
            tag("#", "c"),
            tag("%", "if 1") + tag("%", "endif"),
            tag("%", "raw", ("", "-")) + tag("%", "endraw"),
            f"{text()}{{{{{rng.choice(['', '-', '+'])} 1 {rng.choice(['', '-'])}}}}}",
        ]
        template = "".join(rng.choices(parts, k=3)) + text()
        assert ours(driver, template) == reference(template), repr(template)
