"""Two stages of a model with a large tied LM head give transformers' log-probabilities."""

import json

import pytest
import torch

from tests.support.checkpoints import small_config, write_model
from tests.support.command import TANDEM, run, tandem
from tests.support.reference import (
    EXACT_TOLERANCE,
    FLOAT32,
    random_prompt,
    reference_logits,
    rounding_tolerance,
)

BATCH = ("batch", "-i", "-", "-o", "-")
TOKENS, HIDDEN = 24, 512
# Half of these requests' rows are more than MPI sends without the receiver's consent.
REQUESTS = 80


def requests_for(count, tokens):
    def line(number):
        body = {"prompt": random_prompt(2 + number % 5), "max_tokens": tokens, "ignore_eos": True}
        body |= {"temperature": 0, "logprobs": 0, "return_token_ids": True}
        body |= {"return_tokens_as_token_ids": True}
        return json.dumps({"custom_id": number, "url": "/v1/completions", "body": body}) + "\n"

    return "".join(map(line, range(count))).encode()


def answers_in(result):
    lines = result.output().splitlines()
    return [json.loads(line)["response"]["body"]["choices"][0] for line in lines]


def assert_parity(model, answer, tolerance):
    expected = reference_logits(model, answer).log_softmax(-1)
    seen = answer["logprobs"]["token_logprobs"]
    assert seen == pytest.approx(expected.max(-1).values.tolist(), abs=tolerance)
    chosen = expected[range(len(seen)), answer["token_ids"]]
    assert seen == pytest.approx(chosen.tolist(), abs=tolerance)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    config = small_config(heads=(4, 1), hidden_size=HIDDEN, vocab_size=4001)
    return write_model(tmp_path_factory.mktemp("wide"), config | {"tie_word_embeddings": True})


@pytest.mark.parametrize(
    ("tokens", "step_tokens"), [(TOKENS, 512), (1, 16)], ids=["decoding", "prompts alone"]
)
def test_across_two_hosts(hosts, wide_model, tokens, step_tokens):
    words = [TANDEM, *BATCH, wide_model, *FLOAT32, "--device", "cpu", "--hosts", "a,b", "-pp", 2]
    words += ["--max-num-batched-tokens", step_tokens]
    result = run(hosts.on("a", *words), stdin=requests_for(REQUESTS, tokens), env=hosts.env)
    answers = answers_in(result)
    assert len(answers) == REQUESTS
    for answer in answers:
        assert_parity(wide_model, answer, EXACT_TOLERANCE)


@pytest.mark.parametrize("layout", ["-tp 2 -pp 2", "-pp 2 --speculate ngram"])
def test_on_one_host(wide_model, layout):
    result = tandem(*BATCH, wide_model, *FLOAT32, layout=layout, stdin=requests_for(9, TOKENS))
    answers = answers_in(result)
    assert len(answers) == 9
    for answer in answers:
        assert_parity(wide_model, answer, EXACT_TOLERANCE)


@pytest.mark.parametrize("layout", ["-pp 2", "-tp 2 -pp 2"])
def test_on_emulated_cuda(tmp_path, emulator, layout):
    config = small_config(heads=(2, 2), head_dim=32, vocab_size=2001, tie_word_embeddings=True)
    model = write_model(tmp_path, config)
    options = {"layout": layout, "device": "emulated", "stdin": requests_for(6, 10)}
    answers = answers_in(tandem(*BATCH, model, "--dtype", "float16", **options))
    assert len(answers) == 6
    for answer in answers:
        assert_parity(model, answer, rounding_tolerance(model, answer, torch.float16))
