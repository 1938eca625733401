"""Constrained answers from a model with random weights, which nothing but the masks keeps valid."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import openai
import pydantic
import pytest

from tests.server.serving import CHAT, NAME, TEXT, events, serving, user
from tests.server.test_dialects import CALL, CALL_END, END_OF_TURN, GROUP, GROUP_END, SEPARATOR
from tests.support.checkpoints import random_weights, small_config, write_model
from tests.support.command import DEMO, assert_refused, tandem
from tests.support.demo import WHO, answer_to

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 6},
        "size": {"type": "integer", "minimum": 3, "maximum": 40},
        "tags": {"type": "array", "items": {"enum": ["a", "é"]}, "maxItems": 2},
    },
    "required": ["name", "size", "tags"],
    "additionalProperties": False,
}
REGEX = r"(ab|é[0-9]){2,5}!"
CONFIG = small_config(
    heads=(2, 1),
    head_dim=64,
    vocab_size=680,
    eos_token_id=END_OF_TURN,
    max_position_embeddings=1024,
)
NGRAMS = ["--speculative-config", '{"method": "ngram", "adaptive": false}']


def write_babbler(folder, template="", config=CONFIG):
    write_model(folder, config, random_weights(config))
    tokenizer = json.loads((DEMO / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    for marker in (GROUP, GROUP_END, CALL, CALL_END, SEPARATOR):
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": marker, "special": True})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(DEMO / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text(f"{{# {template} #}}{{{{ messages[-1].content }}}}")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="module")
def babbler(model):
    with serving(model=model) as running:
        yield running


def assert_valid(text):
    jsonschema.validate(json.loads(text), SCHEMA)


def run_batch(model, count, *options, **how):
    """Constrained requests among plain ones, at temperature 1. Returns their answers."""
    forms = [
        {"guided_json": SCHEMA},
        {"max_tokens": 12},
        {"guided_regex": REGEX, "top_k": 5},
        {"guided_regex": REGEX, "top_p": 0.9, "min_tokens": 2},
    ]
    bodies = [
        {"prompt": "abab" * (1 + seed), "seed": seed, "temperature": 1, "max_tokens": 400}
        | forms[seed % 4]
        for seed in range(count)
    ]
    lines = "".join(json.dumps({"url": TEXT, "body": body}) + "\n" for body in bodies)
    output = tandem(
        "batch", model, "-i", "-", *options, stdin=lines.encode(), layout="", **how
    ).output()
    answers = [json.loads(line)["response"]["body"]["choices"][0] for line in output.splitlines()]
    for body, answer in zip(bodies, answers, strict=True):
        if "guided_json" in body:
            assert_valid(answer["text"])
        if "guided_regex" in body:
            assert re.fullmatch(REGEX, answer["text"])
        assert answer["finish_reason"] == "stop" or body["max_tokens"] == 12
    return [answer["text"] for answer in answers]


@pytest.fixture(scope="module")
def lone(model):
    return run_batch(model, 16, "--dtype", "float32", "--max-num-seqs", 1)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, ["-tp", 2]),
        (2, ["-dp", 2]),
        (4, ["-tp", 2, "-pp", 2, *NGRAMS]),
        (2, ["-tp", 2, "--speculate", "MODEL"]),
        (1, NGRAMS),
    ],
    ids=["tp", "dp", "pipeline with n-grams", "draft model", "n-grams"],
)
def test_answers_are_valid_and_the_lone_ones_in_every_layout(model, lone, ranks, options):
    options = [model if option == "MODEL" else option for option in options]
    assert run_batch(model, 16, "--dtype", "float32", *options, ranks=ranks) == lone


@pytest.mark.parametrize(("ranks", "options"), [(1, NGRAMS), (2, ["-tp", 2]), (2, ["-pp", 2])])
def test_on_emulated_gpus(emulator, model, ranks, options):
    run_batch(model, 4, *options, ranks=ranks, device="emulated")


@pytest.mark.parametrize(
    "fields",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"guided_json": json.dumps(SCHEMA), "ignore_eos": True},
        {"json_schema": json.dumps(SCHEMA), "logit_bias": {END_OF_TURN: 100}},
    ],
)
def test_each_way_to_give_a_schema(babbler, fields):
    for choice in babbler.json(CHAT, {"messages": user("Hi"), "n": 8, "seed": 1, **fields})[
        "choices"
    ]:
        assert_valid(choice["message"]["content"])


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"structured_outputs": {"regex": "yes|no"}},
        {"structured_outputs": {"grammar": 'root ::= "yes" | "no"'}},
        {"guided_choice": ["yes", "no"]},
        {"guided_grammar": 'start: "yes" | "no"'},
        {"ebnf": 'root ::= "yes" | "no"'},
    ],
)
def test_each_way_to_give_a_choice(babbler, fields):
    choices = babbler.json(TEXT, {"prompt": "Hi", "n": 32, "seed": 1, **fields})["choices"]
    assert {choice["text"] for choice in choices} == {"yes", "no"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"guided_json": {"uniqueItems": True}}, "uniqueItems"),
        ({"guided_grammar": "root ::= ("}, "grammar"),
        ({"guided_grammar": 'root ::= root "a"'}, "grammar"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "beside"),
    ],
)
def test_a_wrong_form_gets_a_400_before_any_stream(babbler, fields, named, stream):
    body = {"prompt": "Hi", "stream": stream, "n": 2, **fields}
    assert named in babbler.json(TEXT, body, status=400)["error"]["message"]
    babbler.wait_for_idle()


def test_a_grammar_that_never_compiles_holds_up_nobody_and_is_refused(model):
    endless = {"prompt": "Hi", "guided_regex": "((((.{1,99}a){1,99}b){1,99}c){1,99}d){1,99}" * 2000}
    with serving(model=model, ranks=1) as server, ThreadPoolExecutor() as pool:
        refusals = [pool.submit(server.json, TEXT, endless, 400) for _ in range(6)]
        server.wait_for(num_requests_waiting=6)
        assert (
            server.json(TEXT, {"prompt": "Hi", "guided_choice": ["a"]})["choices"][0]["text"] == "a"
        )
        assert server.json(TEXT, {"prompt": "Hi", "max_tokens": 2})["choices"]
        assert not any(refusal.done() for refusal in refusals)
        assert all(
            "does not compile within" in refusal.result()["error"]["message"]
            for refusal in refusals
        )


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    tame: bool


def test_the_sdks_parse(babbler, connect):
    client = connect(babbler)
    chat = client.chat.completions.parse(model=NAME, messages=user("Hi"), response_format=Pet)
    assert isinstance(chat.choices[0].message.parsed, Pet)
    with client.responses.stream(model=NAME, input="Hi", text_format=Pet) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)
    with anthropic.Anthropic(base_url=babbler.url, api_key="none") as other:
        form = {"format": {"type": "json_schema", "schema": SCHEMA}}
        message = other.messages.create(
            model=NAME, max_tokens=400, messages=user("Hi"), extra_body={"output_config": form}
        )
        assert_valid(message.content[0].text)
        tools = [{"name": "f", "input_schema": SCHEMA}]
        with other.messages.stream(
            model=NAME,
            max_tokens=400,
            messages=user("Hi"),
            tools=tools,
            tool_choice={"type": "tool", "name": "f"},
        ) as stream:
            jsonschema.validate(stream.get_final_message().content[0].input, SCHEMA)
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    with client.responses.stream(
        model=NAME, input="Hi", tools=tools, tool_choice={"type": "function", "name": "f"}
    ) as stream:
        assert_valid(stream.get_final_response().output[0].arguments)


TEMPLATES = {
    "none": "",
    "qwen": "tools <tool_call>",
    "qwen-xml": "tools <tool_call> <function= <parameter=",
    "llama": 'tools ipython "parameters"',
    "deepseek-v3": f"{CALL} ```json",
    "deepseek-v3.1": CALL,
}


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_forced_calls_in_each_dialect(tmp_path, connect, template):
    tools = [
        {"type": "function", "function": function}
        for function in ({"name": "f", "parameters": SCHEMA}, {"name": "g"})
    ]
    request = {"model": NAME, "messages": user("Hi"), "tools": tools, "seed": 1, "n": 12}
    with serving(model=write_babbler(tmp_path, template), ranks=1) as server:
        completions = connect(server).chat.completions
        required = request | {"tool_choice": "required", "parallel_tool_calls": False}
        whole = completions.create(**required).choices
        with completions.stream(**required) as stream:
            streamed = stream.get_final_completion().choices
        named = completions.create(
            **request, tool_choice={"type": "function", "function": {"name": "f"}}
        ).choices

    def calls(choices):
        assert {(one.finish_reason, one.message.content or "") for one in choices} == {
            ("tool_calls", "")
        }
        return [
            (call.function.name, call.function.arguments)
            for one in choices
            for call in one.message.tool_calls
        ]

    assert calls(whole) == calls(streamed)
    assert {name for name, _ in calls(whole)} == {"f", "g"}
    assert [name for name, _ in calls(named)] == ["f"] * 12
    for name, arguments in calls(whole) + calls(named):
        jsonschema.validate(json.loads(arguments), SCHEMA if name == "f" else {"const": {}})


def test_a_strict_tool_holds_a_call_to_its_schema_and_leaves_text_free(client):
    def ask(question, **more):
        parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
        tool = {
            "name": "get_weather",
            "description": "The weather in a city.",
            "parameters": parameters | more,
            "strict": True,
        }
        tools = [{"type": "function", "function": tool}]
        return (
            client.chat.completions.create(
                model=NAME,
                messages=user(question),
                tools=tools,
                temperature=0,
                max_tokens=99,
                logit_bias=bias,
            )
            .choices[0]
            .message
        )

    ids = {
        token["content"]: token["id"]
        for token in json.loads((DEMO / "tokenizer.json").read_text())["added_tokens"]
    }
    bias = {ids["<tool_call>"]: 100}
    call = ask("Weather?", properties={"city": {"const": "Oslo"}}, required=["city"]).tool_calls[0]
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    bias = {ids["<tool_call>"]: -100}
    assert ask(WHO).content
    with pytest.raises(openai.BadRequestError, match="contains"):
        ask(WHO, properties={"city": {"contains": {}}})


def test_the_form_follows_the_reasoning(server):
    body = {
        "messages": user("Is 17 a prime number?"),
        "temperature": 0,
        "guided_choice": ["Yes", "No"],
    }
    message = server.json(CHAT, body)["choices"][0]["message"]
    assert message["reasoning"].startswith("17 is not divisible") and message["content"] == "Yes"
    chunks = events(server.call(CHAT, body | {"stream": True})[1])
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "Yes"


def test_generate(model, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text(json.dumps(SCHEMA, indent=2).replace("\n", "\r\n"), encoding="utf-16")
    sampled = ["generate", model, "-p", "Hi", "--temperature", 1, "--seed", 1]
    assert_valid(tandem(*sampled, "--json-schema", file).output())
    assert re.fullmatch(REGEX + "\n", tandem(*sampled, "--regex", REGEX).output())
    assert_refused(tandem(*sampled, "--json-schema", '{"not": {}}'), '"not"')
    free = tandem("generate", DEMO, "-p", WHO, "--temperature", 0, "--regex", ".*").output()
    assert free == answer_to(WHO) + "\n"
