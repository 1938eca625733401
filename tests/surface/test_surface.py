"""Pins what users' programs rely on. Names in released.txt may be added, and never removed."""

import json
import re
from pathlib import Path

import pytest

from tests.server.serving import CHAT, NAME, TEXT, events, serving, user
from tests.support.command import BUILD, DEMO, TANDEM, mpirun, run, tandem
from tests.support.demo import WHO, answer_to

COMMANDS = ("generate", "chat", "tokenize", "serve", "batch", "bench", "plan", "doctor")
ASKED = {"model": NAME, "max_tokens": 3, "return_token_ids": True}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
CHAT_BODY = ASKED | {"messages": user(WHO), "logprobs": True, "top_logprobs": 1}
TEXT_BODY = ASKED | {"prompt": WHO, "logprobs": 1}


def released(section):
    """The words of a paragraph that begins with [section]."""
    text = Path(__file__).with_name("released.txt").read_text()
    found = re.search(rf"^\[{re.escape(section)}\]\n(.*?)(\n\n|\Z)", text, re.M | re.S)
    return set(found[1].split()) if found else set()


def assert_pinned(section, names):
    assert not released(section) - names, f"[{section}] has lost names, which breaks users"
    assert not names - released(section), f"add the new names to [{section}] in released.txt"


def key_paths(value, path=""):
    """Such as ranks.host. Lists are looked through, and keys that are tokens are left out."""
    if isinstance(value, list):
        return set().union({path} - {""} if not value else (), *(key_paths(v, path) for v in value))
    if not isinstance(value, dict) or path.endswith("logprobs.top_logprobs"):
        return {path}
    return set().union(*(key_paths(v, f"{path}.{k}".lstrip(".")) for k, v in value.items()))


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    shown = re.findall(
        r"(?m)^ +(-[-\w]+(?:, *-[-\w]+)*)", run([TANDEM, command, "--help"]).output()
    )
    flags = set(re.findall(r"-[-\w]+", ",".join(shown)))
    common = released("flags of all") | (
        released("engine flags") if command != "tokenize" else set()
    )
    assert common <= flags
    assert_pinned(f"{command} flags", flags - common)


def test_flags_that_help_leaves_out():
    flags = sorted(released("further serve flags"))
    assert flags
    (error,) = run([TANDEM, "serve", *flags]).errors()
    assert "no model was given" in error


@pytest.mark.parametrize(
    "words",
    [
        ("generate", "-p", WHO, "--logprobs", 1),
        ("bench", "--input-len", 4, "--output-len", 4, "--repeat", 1),
        ("plan",),
        ("doctor", "--stall-timeout", 30),
    ],
    ids=lambda words: words[0],
)
def test_json_of_a_command(words):
    result = tandem(words[0], DEMO, *words[1:], "--json", ranks=2)
    report = json.loads(result.stdout)
    # What these lists hold depends on the machine.
    paths = key_paths(report | {key: [] for key in ("problems", "suggestions") if key in report})
    assert_pinned(f"{words[0]} keys", paths)


def test_json_of_tokenize_and_batch():
    ids = run([TANDEM, "tokenize", DEMO, "-p", WHO, "--json"]).json()
    assert_pinned("tokenize keys", key_paths(ids))
    line = {
        "custom_id": "a",
        "method": "POST",
        "url": TEXT,
        "body": {"prompt": WHO, "max_tokens": 1},
    }
    results = tandem("batch", DEMO, "-i", "-", stdin=f"{json.dumps(line)}\nwrong\n".encode())
    assert_pinned("batch keys", key_paths([json.loads(r) for r in results.output().splitlines()]))


def test_routes_and_metrics():
    bodies = {
        CHAT: CHAT_BODY,
        TEXT: TEXT_BODY,
        "/v1/responses": {"input": WHO, "temperature": 0},
        "/v1/messages": {"messages": [{"role": "user", "content": WHO}], "temperature": 0},
        "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": WHO}]},
        "/tokenize": {"prompt": WHO},
        "/detokenize": {"tokens": [5]},
        "/v1/models": None,
        f"/v1/models/{NAME}": None,
        "/version": None,
    }
    with serving(ranks=1) as server:
        for route, body in bodies.items():
            assert_pinned(route, key_paths(server.json(route, body)))
        for route in (CHAT, TEXT):
            stream = server.call(route, bodies[route] | STREAMED)[1]
            assert_pinned(f"{route} streamed", key_paths(events(stream)))
        assert_pinned("error", key_paths(server.json(CHAT, {}, status=400)))
        assert server.call("/health")[0].status == 200
        metrics = server.call("/metrics")[1].decode()
    assert_pinned("metrics", {":".join(m) for m in re.findall(r"# TYPE (\S+) (\w+)", metrics)})


def test_exported_symbols():
    libraries = [BUILD / "lib" / name for name in ("libtandem.so", "libtandem_mpi.so")]
    listing = run(["nm", "--dynamic", "--demangle", "--defined-only", *libraries]).output()
    assert_pinned("symbols", set(re.findall(r"(?m)^\w+ \w (?:[a-z ]+ for )?([^(\[\n]+)", listing)))


def test_a_program_that_uses_the_whole_api():
    result = mpirun("--oversubscribe", "-np", 2, BUILD / "tests" / "bin" / "whole_api", DEMO)
    assert result.output() == answer_to(WHO)
