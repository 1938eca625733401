"""A prompt's log-probabilities, and the fields that shape a prompt."""

import json

import pytest
import torch

from tests.server.serving import CHAT, TEXT, events, serving, user
from tests.support.checkpoints import random_weights, small_config, write_model
from tests.support.command import DEMO, tandem
from tests.support.demo import STORY, WHO, answer_to
from tests.support.reference import (
    EXACT_TOLERANCE,
    random_prompt,
    reference_logits,
    rounding_tolerance,
)

CONFIG = small_config(heads=(2, 1), head_dim=64, vocab_size=50, max_position_embeddings=256)
PROMPT = random_prompt(70, 50)
AS_AN_ANSWER = {"prompt_token_ids": PROMPT[:1], "token_ids": PROMPT[1:]}
SCORE = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
# Several chunks, each with more rows than the LM head takes at once.
SMALL_STEPS = ["--max-num-seqs", 3, "--max-num-batched-tokens", 24]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), CONFIG, random_weights(CONFIG))


def score(model, *options, **how):
    """The same prompt three times, beside a request that puts it in the prefix cache."""
    plain = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    bodies = [plain, *[plain | {"prompt_logprobs": 2}] * 3]
    lines = "".join(json.dumps({"url": TEXT, "body": body}) + "\n" for body in bodies)
    output = tandem(
        "batch", model, "-i", "-", *SMALL_STEPS, *options, stdin=lines.encode(), layout="", **how
    ).output()
    return [json.loads(line)["response"]["body"]["choices"][0] for line in output.splitlines()]


def worst_error(model, choices):
    expected = torch.log_softmax(reference_logits(model, AS_AN_ANSWER), -1)
    errors = []
    for choice in choices:
        first, *entries = choice["prompt_logprobs"]
        assert first is None and len(entries) == len(PROMPT) - 1
        for row, token, entry in zip(expected, PROMPT[1:], entries, strict=True):
            assert str(token) in entry and {1, 2} <= {one["rank"] for one in entry.values()}
            errors += [abs(one["logprob"] - float(row[int(id)])) for id, one in entry.items()]
    return max(errors)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, ["--speculate", "ngram"]), (3, ["-tp", 3]), (2, ["-pp", 2]), (2, ["-dp", 2])],
)
def test_scores_match_transformers_and_change_no_answer(model, ranks, options):
    plain, *scored = score(model, "--dtype", "float32", *options, ranks=ranks)
    assert worst_error(model, scored) < EXACT_TOLERANCE
    assert all(choice["token_ids"] == plain["token_ids"] for choice in scored)


def test_on_emulated_gpus(emulator, model):
    scored = score(model, "--dtype", "float16", "-tp", 2, ranks=2, device="emulated")[1:]
    assert worst_error(model, scored) < rounding_tolerance(model, AS_AN_ANSWER, torch.float16)


def test_echo_has_an_entry_for_each_token_and_one_for_the_answers(server):
    prompt = server.json(
        "/tokenize",
        {
            "messages": [*user(WHO), {"role": "assistant", "content": answer_to(WHO)}],
            "continue_final_message": True,
        },
    )["tokens"]
    (choice,) = server.json(TEXT, {"prompt": [prompt], **SCORE})["choices"]
    found = choice["logprobs"]
    assert choice["finish_reason"] == "stop", "the one token ends the turn"
    assert len(found["tokens"]) == len(found["token_logprobs"]) == len(prompt) + 1
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    assert found["token_logprobs"][-2] == max(found["top_logprobs"][-2].values())
    assert found["text_offset"][-1] == len(choice["text"])

    alone = server.json(TEXT, {"prompt": prompt, **SCORE, "max_tokens": 0})
    assert alone["choices"][0]["logprobs"]["token_logprobs"] == found["token_logprobs"][:-1]
    assert alone["usage"]["completion_tokens"] == 0


def test_a_streamed_echo_adds_up_to_the_whole(server):
    body = {"prompt": "Once upon é", **SCORE, "max_tokens": 3}
    whole = server.json(TEXT, body)["choices"][0]["logprobs"]
    parts = [
        chunk["choices"][0]["logprobs"]
        for chunk in events(server.call(TEXT, body | {"stream": True})[1])
    ]
    assert {name: [value for part in parts for value in part[name]] for name in whole} == whole


def test_a_chat_scores_its_rendered_prompt(server):
    answer = server.json(CHAT, {"messages": user(WHO), "prompt_logprobs": 0, "max_tokens": 1})
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]


def test_tokenizer_info(server):
    info = server.json("/tokenizer_info")
    assert (
        info["eos_token"] == json.loads((DEMO / "tokenizer_config.json").read_text())["eos_token"]
    )
    assert info["chat_template"] == (DEMO / "chat_template.jinja").read_text()


def content(server, **fields):
    return server.json(CHAT, {"temperature": 0, **fields})["choices"][0]["message"]["content"]


def test_the_last_message_is_continued(server):
    begun, space, rest = answer_to(STORY).partition(" ")
    messages = [*user(STORY), {"role": "assistant", "content": begun}]
    assert content(server, messages=messages, continue_final_message=True) == space + rest
    anthropic = server.json(
        "/v1/messages", {"messages": messages, "max_tokens": 999, "temperature": 0}
    )
    assert anthropic["content"][0]["text"] == space + rest
    both = {"messages": messages, "continue_final_message": True, "add_generation_prompt": True}
    assert "only one" in server.json(CHAT, both, status=400)["error"]["message"]


def test_the_stop_string_can_be_kept(server):
    kept = {
        "stop": "cable",
        "include_stop_str_in_output": True,
        "max_tokens": 999,
        "temperature": 0,
    }
    expected = answer_to(STORY).partition("cable")[0] + "cable"
    assert content(server, messages=user(STORY), **kept) == expected
    prompt = server.json("/tokenize", {"messages": user(STORY)})["tokens"]
    assert server.json(TEXT, {"prompt": prompt, **kept})["choices"][0]["text"] == expected


def test_a_prompt_is_cut_from_its_start(server):
    ids = list(range(100)) * 30
    body = {"prompt": ids, "max_tokens": 8, "return_token_ids": True}
    for kept, count in [(5, 5), (-1, 2040)]:
        (choice,) = server.json(TEXT, body | {"truncate_prompt_tokens": kept})["choices"]
        assert choice["prompt_token_ids"] == ids[-count:]
    long = {"messages": user("a b " * 5000), "truncate_prompt_tokens": 9, "max_tokens": 1}
    assert server.json(CHAT, long)["usage"]["prompt_tokens"] == 9


def test_special_tokens_are_added_as_asked(tmp_path):
    for file in DEMO.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    tokenizer = json.loads((DEMO / "tokenizer.json").read_text())
    first = tokenizer["added_tokens"][0]
    name = first["content"]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [
            {"SpecialToken": {"id": name, "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ],
        "pair": [],
        "special_tokens": {name: {"id": name, "ids": [first["id"]], "tokens": [name]}},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serving(model=tmp_path, ranks=1) as server:
        for route, prompt, usual in [
            (TEXT, {"prompt": "a"}, True),
            (CHAT, {"messages": user("a")}, False),
        ]:
            counts = {}
            for add in (None, False, True):
                body = prompt | {"add_special_tokens": add, "max_tokens": 1}
                counts[add] = server.json(route, body)["usage"]["prompt_tokens"]
                assert server.json("/tokenize", body)["count"] == counts[add]
            assert counts[None] == counts[usual] and counts[True] == counts[False] + 1
