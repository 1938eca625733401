"""The tokenizer and prompts of Qwen3.5, its successors, and DeepSeek-V3.2."""

import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from tests.support.command import DEMO
from tests.text.text_support import published, random_texts


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.fixture
def load(driver, tmp_path):
    """The demo's tokenizer, under a model type and a published template."""

    def with_files(model_type, template=None):
        shutil.copy(DEMO / "tokenizer.json", tmp_path)
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<|endoftext|>"}')
        if template:
            shutil.copy(published(f"../newer-models/{template}"), tmp_path / "chat_template.jinja")
        driver.ask(load=str(tmp_path))
        return driver

    return with_files


def test_qwen3_5_keeps_combining_marks_in_their_words(driver, tmp_path):
    for name in ("config.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(published(f"../newer-models/Qwen3.5-0.8B/{name}"), tmp_path)
    # The published vocabulary is the bytes, and then what each merge makes.
    tokens = list(json.loads((DEMO / "tokenizer.json").read_text())["model"]["vocab"])[:256]
    merges = (tmp_path / "merges.txt").read_text().splitlines()
    tokens += [line.replace(" ", "") for line in merges if not line.startswith("#version")]
    vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    reference = Tokenizer(models.BPE.from_file(f"{tmp_path}/vocab.json", f"{tmp_path}/merges.txt"))
    pattern = json.loads((tmp_path / "tokenizer_config.json").read_text())["pretokenize_regex"]
    reference.normalizer = normalizers.NFC()
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    driver.ask(load=str(tmp_path))
    for text in ["สวัสดีครับ ยินดีที่ได้รู้จัก", "नमस्ते दुनिया", *random_texts(100, ["a"])]:
        assert not text or driver.ask(prompt=text)["ids"] == reference.encode(text).ids, text


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.6-27B", "Qwen3.8-27B"])
def test_a_system_message_may_stand_anywhere(load, name):
    driver = load("qwen3_5", f"{name}/chat_template.jinja")
    given = [turn("system", "a"), turn("developer", "b"), turn("user", "c"), turn("system", "d")]
    meant = [turn("system", "a\n\nb"), turn("user", "c"), turn("user", "d")]
    assert driver.chat(given) == driver.chat(meant)


def test_every_usual_reasoning_effort_has_a_level(load):
    driver = load("qwen3_5", "Qwen3.8-27B/chat_template.jinja")

    def text(**variables):
        return driver.chat([turn("user", "a")], **variables)["text"]

    assert text(reasoning_effort="high") == text(reasoning_effort="xhigh")
    assert text(reasoning_effort="minimal") == text(reasoning_effort="low") != text()
    assert text(reasoning_effort="none") == text(enable_thinking=False) != text()


CALLS = [
    {"type": "function", "function": {"name": "f", "arguments": {"s": 'é "\n', "n": [1, None]}}},
    {"type": "function", "function": {"name": "g", "arguments": {}}},
]
CONVERSATION = [
    turn("system", "S"),
    turn("user", "U1"),
    turn("assistant", "A1", reasoning_content="dropped"),
    turn("user", "U2"),
    turn("assistant", "", reasoning_content="kept", tool_calls=CALLS),
    turn("tool", "R1"),
    turn("tool", "R2"),
]


def test_v3_2_has_a_prompt_format_without_a_template(load):
    text = load("deepseek_v32").chat(CONVERSATION, thinking=True)["text"]
    assert text == (
        "<|endoftext|>S<｜User｜>U1<｜Assistant｜></think>A1<｜end▁of▁sentence｜>"
        "<｜User｜>U2<｜Assistant｜><think>kept</think>\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="s" string="true">é "\n</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="n" string="false">[1, null]</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="g">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
        "<｜end▁of▁sentence｜>\n\n<function_results>\n<result>R1</result>\n<result>R2</result>\n"
        "</function_results>\n\n<think>"
    )


def test_v3_2_lists_tools_as_another_template_for_it_does(load):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    ours, theirs = (
        load("deepseek_v32", template).chat(CONVERSATION, tools, thinking=True)["text"]
        for template in (None, "DeepSeek-V3.2/community_template.jinja")
    )
    assert ours.partition("## Tools")[0] == theirs.partition("## Tools")[0]
    assert ours.partition("<functions>")[2] == theirs.partition("<functions>")[2] != ""
