"""--quantization, which quantises a 16-bit checkpoint while it loads."""

import json
import math
import shutil

import pytest
import torch

from benchmarks.report import SHAPES
from tests.support.checkpoints import random_weights, small_config, write_model
from tests.support.command import DEMO, assert_refused, tandem
from tests.support.families import V3
from tests.support.reference import (
    EXACT_TOLERANCE,
    FLOAT32,
    GREEDY,
    continue_ids,
    logprob_error,
    random_prompt,
    reference_logits,
    rounding_tolerance,
)

PROMPT = random_prompt(40)
WIDE = small_config("qwen2", (8, 2), hidden_size=256, intermediate_size=384)
CONFIGS = {
    "wide": WIDE,
    # Heads of 16 cut groups, and no kernel takes an MLP of 152.
    "ragged-and-tied": small_config("llama", (6, 3), tie_word_embeddings=True),
    "mla": V3 | {"n_routed_experts": 16, "moe_intermediate_size": 64, "num_hidden_layers": 4},
}


def answer_of(folder, kind, *options, **launch):
    return continue_ids(folder, PROMPT, 3, *GREEDY, "--quantization", kind, *options, **launch)


def difference(one, other):
    assert one["token_ids"] == other["token_ids"]
    steps = zip(one["logprobs"], other["logprobs"], strict=True)
    pairs = (pair for a, b in steps for pair in zip(a["top"], b["top"], strict=True))
    return max(abs(a["logprob"] - b["logprob"]) for a, b in pairs)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_result_depends_on_no_layout(tmp_path, name, kind):
    write_model(tmp_path, CONFIGS[name])
    alone = answer_of(tmp_path, kind, *FLOAT32, "--threads", 1)
    assert answer_of(tmp_path, kind, *FLOAT32, "--threads", 3)["logprobs"] == alone["logprobs"]
    for launch in ({"ranks": 3}, {"ranks": 2, "layout": "-pp 2"}):
        assert difference(answer_of(tmp_path, kind, *FLOAT32, **launch), alone) < EXACT_TOLERANCE


def test_more_bits_take_more_memory_and_lose_less(tmp_path):
    write_model(tmp_path, WIDE)
    answers = [answer_of(tmp_path, kind, *FLOAT32) for kind in ("int4", "fp8", "int8")]
    errors = [logprob_error(answer, reference_logits(tmp_path, answer)) for answer in answers]
    # Steps of about 0.27, 0.09 and 0.02 of the weights' RMS, where the logits' own RMS is 1.
    assert errors == sorted(errors, reverse=True)
    assert errors[0] < 0.8 and errors[1] < 0.3 and EXACT_TOLERANCE < errors[2] < 0.08
    whole = continue_ids(tmp_path, PROMPT, 1)["ranks"][0]["weight_bytes"]
    shares = [answer["ranks"][0]["weight_bytes"] / whole for answer in answers]
    assert shares == pytest.approx([0.335, 0.585, 0.515], abs=0.01)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_gpu_holds_the_same_weights(tmp_path, emulator, kind, tied):
    write_model(tmp_path, WIDE | {"tie_word_embeddings": tied})
    exact = answer_of(tmp_path, kind, *FLOAT32)
    emulated = answer_of(tmp_path, kind, device="emulated", ranks=2)
    first = [
        answer | {key: answer[key][:1] for key in ("token_ids", "logprobs")}
        for answer in (exact, emulated)
    ]
    assert difference(*first) < rounding_tolerance(tmp_path, exact, torch.bfloat16)


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_broken_weight_is_named(tmp_path, kind, value):
    name, weights = "model.layers.0.mlp.up_proj.weight", random_weights(WIDE)
    weights[name][17, 40] = value
    write_model(tmp_path, WIDE, weights)
    result = tandem("generate", tmp_path, "--prompt-ids", 1, "--quantization", kind)
    assert_refused(result, name)


def test_a_weight_of_zeros_stays_zero(tmp_path):
    weights = random_weights(WIDE)
    weights["lm_head.weight"].zero_()
    weights["model.layers.0.mlp.up_proj.weight"].zero_()
    write_model(tmp_path, WIDE, weights)
    for kind in ("int4", "fp8"):
        logprob = answer_of(tmp_path, kind)["logprobs"][0]["logprob"]
        assert logprob == pytest.approx(-math.log(WIDE["vocab_size"]))


def test_a_model_that_does_not_fit_is_told_of_it():
    words = ["plan", SHAPES / "qwen2.5-7b", "--device", "cpu", "--memory-limit", "6G"]
    assert_refused(tandem(*words), "--quantization int4 would fit")
    tandem(*words, "--quantization", "int4").output()


def test_a_batch_does_not_resume_in_another_precision(tmp_path):
    model = shutil.copytree(DEMO, tmp_path / "model")
    body = {"prompt": "a", "max_tokens": 1}
    line = {"custom_id": "0", "method": "POST", "url": "/v1/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line) + "\n")
    words = ["batch", model, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
    tandem(*words).output()
    assert_refused(tandem(*words, "--resume", "--quantization", "int4"), "model")
