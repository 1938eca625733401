"""Each family's reasoning and tool calls, from models that say a given text, on two ranks."""

import json
import shutil

import pytest

from tests.server.serving import CHAT, NAME, serving, user
from tests.support.checkpoints import small_config, write_scripted_model
from tests.support.command import DEMO

END_OF_TURN = 642
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("add", "now")]
CALLS = [("add", '{"a": 1, "b": "é"}'), ("now", "{}")]
GROUP, GROUP_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, CALL_END, SEPARATOR = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"

# What shows the format in the template, the end of its prompt, and the tokens of the answer.
# Markers come both as one token and in pieces.
DIALECTS = {
    "qwen": (
        "tools <tool_call> </think>",
        "\\n",
        ["<th", "ink>\na", "\n</th", "ink>\n\nb\n", "<tool_call>", '\n{"name": "add", "argu']
        + ['ments": {"a": 1, ', '"b": "é"}}\n</tool_', "call>\n<to", 'ol_call>\n{"name": "now"']
        + [', "arguments": {}}\n', "</tool_call>"],
    ),
    "deepseek-r1": (
        f"{CALL} ```json",
        "<think>\\n",
        ["a<", "/thi", "nk>b", GROUP, CALL, "function", SEPARATOR, 'add\n```json\n{"a": 1, ']
        + ['"b": "é"}\n```', CALL_END, "\n<｜tool▁", f"call▁begin｜>function{SEPARATOR}now\n`"]
        + ["``json\n{}\n```<｜", "tool▁call▁end｜>", GROUP_END],
    ),
    "deepseek-v3.1": (
        CALL,
        "<think>\\n",
        ["a</", "think>b", GROUP, CALL, "add", SEPARATOR, '{"a": 1, ', '"b": "é"}', CALL_END]
        + ["<｜tool▁", f"call▁begin｜>now{SEPARATOR}", "{}<｜", "tool▁call▁end｜>", GROUP_END],
    ),
    "deepseek-v3.2": (
        "tools ｜DSML｜ function_calls </think>",
        "<think>\\n",
        ["a</", "think>b\n\n<", "｜DSML｜", 'function_calls>\n<｜DSML｜invoke name="add">\n<｜DS']
        + ['ML｜parameter name="a" string="false">1</｜DSML｜parameter>', "\n<｜DSML｜parameter"]
        + [' name="b" string="true">é</｜DSML｜parameter>\n</｜DSML｜invoke>', "\n<｜DSML｜invoke"]
        + [' name="now">', "\n</｜DSML｜invoke>\n</｜DSML｜function_calls>"],
    ),
}


def write_speaker(folder, shows, prompt_end, pieces, specials=()):
    """The demo's tokenizer with a token for each piece, and weights that say them in turn."""
    tokenizer = json.loads((DEMO / "tokenizer.json").read_text())
    vocab, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    ids = vocab | {token["content"]: token["id"] for token in added}
    for piece in pieces:
        if piece not in ids:
            ids[piece] = added[-1]["id"] + 1
            special = piece in (GROUP, GROUP_END, CALL, CALL_END, SEPARATOR, "｜DSML｜")
            added.append(added[-1] | {"id": ids[piece], "content": piece, "special": special})
    for token in added:
        token["special"] |= token["content"] in specials
    script = [vocab["\u010a"], *(ids[piece] for piece in pieces), END_OF_TURN]  # from a line break
    write_scripted_model(folder, small_config(vocab_size=672, eos_token_id=END_OF_TURN), script)
    shutil.copy(DEMO / "tokenizer_config.json", folder)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    template = f"{{# {shows} #}}{{{{ messages[-1].content + '{prompt_end}' }}}}"
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="module", params=DIALECTS)
def speaker(request, tmp_path_factory):
    folder = write_speaker(tmp_path_factory.mktemp("speaker"), *DIALECTS[request.param])
    with serving(model=folder) as running:
        yield running


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_then_content_then_calls(speaker, connect, stream, parallel):
    completions = connect(speaker).chat.completions
    request = {"model": NAME, "messages": user("Hi"), "tools": TOOLS}
    if stream:
        with completions.stream(**request, parallel_tool_calls=parallel) as chunks:
            (choice,) = chunks.get_final_completion().choices
    else:
        (choice,) = completions.create(**request, parallel_tool_calls=parallel).choices
    message = choice.message
    assert (message.reasoning, message.reasoning_content, message.content) == ("a", "a", "b")
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == (CALLS if parallel else CALLS[:1])
    assert len({call.id for call in message.tool_calls}) == len(calls)
    assert choice.finish_reason == "tool_calls"


def test_a_past_call_beside_text_reaches_a_template_that_shows_only_one(tmp_path):
    write_speaker(tmp_path, "", "", [])
    (tmp_path / "chat_template.jinja").write_text(
        f"{{# {CALL} ```json #}}{{% for message in messages %}}"
        "{% if message['role'] == 'assistant' and message['content'] is none %}"
        "[{{ message.tool_calls[0].function.name }}]"
        "{% else %}{{ '' + message.content }}{% endif %}"
        "{% endfor %}"
    )
    call = {"function": {"name": "now", "arguments": "{}"}}
    messages = [*user("a"), {"role": "assistant", "content": "b", "tool_calls": [call]}]
    with serving(model=tmp_path, ranks=1) as server:
        ids = server.json("/tokenize", {"messages": messages})["tokens"]
        assert server.json("/detokenize", {"tokens": ids})["prompt"] == "ab[now]"


def reply(server, **fields):
    (choice,) = server.json(CHAT, {"messages": user("Hi"), "temperature": 0, **fields})["choices"]
    message = choice["message"]
    return message.get("reasoning"), message["content"], choice["finish_reason"]


THOUGHT = ["<think>", "is it odd?", "</think>", "\n\nIt", "<|turn|>", " is odd", ".\nYes"]


@pytest.mark.parametrize("specials", [THOUGHT[4:5], THOUGHT[0:5:2]], ids=["plain", "special"])
def test_stop_strings_apply_to_the_answer_and_not_to_reasoning(tmp_path, specials):
    with serving(model=write_speaker(tmp_path, "</think>", "\\n", THOUGHT, specials)) as server:
        assert reply(server) == ("is it odd?", "It is odd.\nYes", "stop")
        assert reply(server, stop="odd", max_tokens=6) == ("is it odd?", "It is ", "stop")
        assert reply(server, stop="\n") == ("is it odd?", "It is odd.", "stop")
        assert reply(server, stop="<|turn|>") == ("is it odd?", "It", "stop")
        assert reply(server, stop=["It", "Yes"], min_tokens=5)[1] == "It is odd.\n"
        assert reply(server, stop="</think>") == ("is it odd?", None, "stop")


def test_a_named_parser_splits_what_the_template_does_not_show(tmp_path):
    pieces = [*THOUGHT[:2], '<tool_call>{"name": "now", "arguments": {}}', "</tool_call>"]
    parsers = ["--reasoning-parser", "deepseek_r1", "--tool-call-parser", "hermes"]
    with serving(*parsers, model=write_speaker(tmp_path, "tools", "\\n", pieces)) as server:
        assert reply(server, tools=TOOLS) == ("is it odd?", None, "tool_calls")
