"""Chat templates against transformers' apply_chat_template."""

import json
import os
import random
from pathlib import Path

import pytest
from text_support import Refused, as_trained, published, random_text
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'Today\'s <b>weather</b> & "wind", 天气\n',
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "A city"},
                "unit": {"type": "string", "enum": ["°C", "°F"], "default": None},
                "hours": {"type": "array", "items": {"type": "number", "minimum": 1e-7}},
                "id": {"type": ["integer", "null"], "maximum": 2**64, "nullable": True},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "now", "description": "", "parameters": {}}}
ARGUMENTS = [{}, {"city": "Zürich"}, {"z": [1, 2.0, None], "a": {"it's": True}, "b": 1e22}]
MARKERS = ["<think>", "</think>", "<tool_response>", "</tool_response>", "/no_think", "<|im_end|>"]


def assistant_turn(rng):
    text = random_text(rng, MARKERS)
    turn = {"role": "assistant", "content": rng.choice([text, f"<think>\nhm\n</think>\n\n{text}"])}
    if rng.random() < 0.3:
        turn[rng.choice(["reasoning_content", "reasoning"])] = rng.choice(["\nso\n", "", None])
    if rng.random() < 0.5:
        return [turn]
    as_text = rng.random() < 0.5
    calls = [
        {"name": "get_weather", "arguments": json.dumps(arguments) if as_text else arguments}
        for arguments in rng.sample(ARGUMENTS, rng.randint(1, 2))
    ]
    turn["content"] = rng.choice([None, None, "", turn["content"]])
    turn["tool_calls"] = [{"id": "call12345", "type": "function", "function": c} for c in calls]
    result = {"role": "tool", "tool_call_id": "call12345", "content": '{"t": 21.5}'}
    return [turn] + [result] * len(calls)


def random_chats(count):
    """Yields (messages, tools, variables)."""
    rng = random.Random(count)
    for _ in range(count):
        messages = [{"role": "system", "content": random_text(rng, [])}] * rng.randint(0, 1)
        for last in [False] * rng.randint(0, 2) + [True]:
            messages.append({"role": "user", "content": random_text(rng, MARKERS)})
            if not last or rng.random() < 0.3:
                messages += assistant_turn(rng)
        switches = ["add_generation_prompt", "enable_thinking", "thinking"]
        variables = {name: rng.random() < 0.5 for name in switches if rng.random() < 0.3}
        yield messages, rng.choice([None, None, [], [WEATHER], [WEATHER, CLOCK]]), variables


def expected_text(reference, messages, tools, variables):
    """None where transformers fails, both with null fields dropped and with them kept."""
    variables = {"add_generation_prompt": True, **variables}
    try:
        return reference.apply_chat_template(messages, tools, tokenize=False, **variables)
    except Exception:
        template = reference.get_chat_template(tools=tools)
        variables = {**reference.special_tokens_map, **variables}
    try:
        return render_jinja_template([messages], tools, chat_template=template, **variables)[0][0]
    except Exception:
        return None


def tidies_messages(reference):
    """Older releases, conda-forge's among them, neither drop nulls nor rename reasoning."""
    message = {"role": "assistant", "content": None, "reasoning": "so"}
    keys = reference.apply_chat_template(
        [message], chat_template="{{ messages[0] | sort | join(' ') }}", tokenize=False
    )
    return keys == "reasoning reasoning_content role thinking"


def is_tidy(message):
    return None not in message.values() and not {"reasoning", "reasoning_content"} & set(message)


def assert_same_chats(driver, folder, count=150):
    reference = as_trained(folder)
    driver.ask(load=str(folder))
    rendered = 0
    tidies = tidies_messages(reference)
    for messages, tools, variables in random_chats(count):
        if not tidies and not all(map(is_tidy, messages)):
            continue
        expected = expected_text(reference, messages, tools, variables)
        if expected is None:
            with pytest.raises(Refused):
                driver.chat(messages, tools, **variables)
        elif (prompt := driver.chat(messages, tools, **variables))["text"] != expected:
            # A template may print the date, which may just have changed.
            again = driver.chat(messages, tools, **variables)["text"]
            assert again == expected_text(reference, messages, tools, variables)
        else:
            if "<|im_end|>" not in json.dumps(messages):
                assert prompt["ids"] == reference(expected, add_special_tokens=False)["input_ids"]
            rendered += 1
    assert rendered > 0


def byte_model(folder, config):
    """A folder with `config` and a tokenizer of single bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_every_published_template(driver, tmp_path):
    paths = sorted(published().glob("*/tokenizer_config.json"))
    assert paths
    for path in paths:
        folder = byte_model(tmp_path / path.parent.name, json.loads(path.read_text()))
        assert_same_chats(driver, folder)


@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen2.5-7B-Instruct", "DeepSeek-V3"])
def test_published_template_with_its_tokenizer(driver, name):
    assert_same_chats(driver, published(name), count=60)


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "DeepSeek-V3", "DeepSeek-R1", "DeepSeek-V3.1"])
def test_past_reasoning_and_a_tool_call_with_null_content(driver, tmp_path, name):
    config = json.loads((published(name) / "tokenizer_config.json").read_text())
    call = {
        "type": "function",
        "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'},
    }
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "<think>\nA greeting.\n</think>\n\nHi!"},
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "-3"},
    ]
    reference = AutoTokenizer.from_pretrained(byte_model(tmp_path, config))
    driver.ask(load=str(tmp_path))
    text = driver.chat(messages, [WEATHER])["text"]
    assert text == expected_text(reference, messages, [WEATHER], {})
    assert "Oslo" in text


def test_named_templates_and_what_they_are_given(driver, tmp_path):
    given = "{{ messages | tojson }}{{ [tools, documents, bos_token, unk_token, thinking] }}"
    templates = [
        {"name": name, "template": f"{name}{given}{{{{ add_generation_prompt }}}}"}
        for name in ["rag", "tool_use", "default"]
    ]
    config = {
        "tokenizer_class": "TokenizersBackend",
        "bos_token": "<s>",
        "chat_template": templates,
    }
    assert_same_chats(driver, byte_model(tmp_path, config))


def test_further_templates(driver, tmp_path):
    if "TANDEM_TEST_TEMPLATES" not in os.environ:
        pytest.skip("TANDEM_TEST_TEMPLATES names no folder of .jinja files")
    config = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    byte_model(tmp_path, config)
    paths = sorted(Path(os.environ["TANDEM_TEST_TEMPLATES"]).glob("*.jinja"))
    assert paths
    for path in paths:
        (tmp_path / "chat_template.jinja").write_bytes(path.read_bytes())
        print(path.name)
        assert_same_chats(driver, tmp_path, count=60)
