"""Options that replace a model's own files."""

import json

import pytest

from tests.server.serving import TEXT, serving
from tests.support.checkpoints import random_weights, small_config, write_model
from tests.support.command import DEMO, TANDEM, assert_refused, run, tandem

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
THETA = {"rope_type": "default", "rope_theta": 500.0}


@pytest.mark.parametrize(
    "option",
    [
        ("--rope-scaling", YARN),
        ("--json-model-override-args", {"rope_scaling": YARN}),
        ("--hf-overrides", {"text_config": {"rope_parameters": YARN}}),
    ],
    ids=lambda option: option[0],
)
def test_yarn_from_an_option_is_yarn_from_the_file(tmp_path, option):
    config = small_config(max_position_embeddings=64, rope_parameters=THETA)
    config.pop("rope_theta", None)
    weights = random_weights(config)
    plain = write_model(tmp_path / "plain", config, weights)
    scaled = write_model(tmp_path / "scaled", config | {"rope_parameters": THETA | YARN}, weights)
    words = ["--prompt-ids", "1,2,3,4,5", "--max-tokens", 3, "--json", "--max-model-len", "0.25k"]
    assert_refused(tandem("generate", plain, *words), "--rope-scaling")
    given = tandem("generate", plain, *words, option[0], json.dumps(option[1]), ranks=2).json()
    assert given["logprobs"] == tandem("generate", scaled, *words, ranks=2).json()["logprobs"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_and_its_default_variables(tmp_path, encoding):
    source, file = "{{ a }}\n{{ b }}{{ messages[0].content }}", tmp_path / "own.jinja"
    file.write_text(source, encoding, newline="\r\n")
    words = [TANDEM, "tokenize", DEMO, "-p", "!", "--json", "--chat-template-kwargs", '{"b": 3}']
    words += ["--default-chat-template-kwargs", '{"a": 1, "b": 2}', "--chat-template"]
    assert [run([*words, own]).json()["text"] for own in (file, source)] == ["1\n3!"] * 2


@pytest.mark.parametrize(
    ("words", "mention"),
    [
        (["--chat-template", "missing.jinja"], "missing.jinja"),
        (["--chat-template", "{% if %}"], "--chat-template"),
        (["--tokenizer", "/"], "tokenizer"),
        (["--default-chat-template-kwargs", "[]"], "--default-chat-template-kwargs"),
        (["--generation-config", "none"], "vllm"),
        (["--override-generation-config", '{"temperature": -1}'], "--override-generation-config"),
        (["--override-generation-config", '{"num_beams": 2}'], "num_beams"),
    ],
)
def test_a_bad_one_is_refused_at_the_start(words, mention):
    assert_refused(tandem("serve", DEMO, "--port", 0, *words), mention)


def test_sampling_defaults_and_a_seed_for_the_server(demo_copy):
    (demo_copy / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 2}')

    def answers(*options):
        body = {"prompt": [5], "max_tokens": None, "ignore_eos": True, "return_token_ids": True}
        with serving(*options, "--max-model-len", 20, model=demo_copy, ranks=1) as server:
            return [server.json(TEXT, body)["choices"][0]["token_ids"] for _ in range(2)]

    assert len(answers()[0]) == 2 and len(answers("--generation-config", "vllm")[0]) == 19
    hot = ["--override-generation-config", '{"temperature": 9, "max_new_tokens": 8}', "--seed", 1]
    first, second = answers(*hot)
    assert len(first) == 8 and first != second and answers(*hot) == [first, second]
