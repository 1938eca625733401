"""A published model answers as it does under transformers.

TANDEM_TEST_REAL_MODEL names it, as a folder or as a hub id that is in the Hugging Face cache.
"""

import os
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.constants import HF_HUB_CACHE
from transformers import AutoTokenizer

from tests.support.command import EMULATED, MPIRUN_AS_ROOT, TANDEM, run, tandem
from tests.support.reference import (
    FLOAT32,
    GREEDY,
    TOP,
    assert_greedy_parity,
    reference_logits,
    reference_model,
)

MODEL = os.environ.get("TANDEM_TEST_REAL_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Who are you? Answer in 2 sentences, with a café ☕ in one."
LENGTH = 32


@pytest.fixture(scope="module")
def folder():
    if Path(MODEL).is_dir():
        return Path(MODEL)
    for name in ("model.safetensors", "model.safetensors.index.json"):
        if isinstance(file := try_to_load_from_cache(MODEL, name), str):
            return Path(file).parent
    pytest.skip(f"{MODEL} is not in the cache; `tandem generate {MODEL} -p Hi` fetches it")


@pytest.fixture(scope="module")
def expected(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    ids = reference_model(folder).generate(
        **inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=LENGTH
    )[0, len(prompt) :]
    text = tokenizer.decode(ids, skip_special_tokens=True)
    return {"prompt_token_ids": prompt, "token_ids": ids.tolist(), "text": text}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_greedy_text_and_logprobs(folder, expected, ranks):
    options = [*GREEDY, *FLOAT32, "--repetition-penalty", 1, "--max-tokens", LENGTH]
    answer = tandem(
        "generate", MODEL, "-p", QUESTION, *options, "--json", "--logprobs", TOP, ranks=ranks
    ).json()
    assert {key: answer[key] for key in expected} == expected
    assert_greedy_parity(answer, reference_logits(folder, answer))


def test_the_cuda_path_on_two_hosts_gives_the_cpus_text(emulator, hosts, folder):
    def text(program, device):
        words = ["generate", MODEL, "--device", device, "-tp", 2, "-p", "Who are you?"]
        words += ["--max-tokens", 8]
        cache = ["-x", f"HF_HUB_CACHE={HF_HUB_CACHE}", "-x", "HF_HUB_OFFLINE"]
        line = hosts.on("a", "mpirun", "-H", "a,b", *cache, program, *words)
        result = run(line, env=hosts.env | MPIRUN_AS_ROOT, timeout=900)
        assert f"on {device} (" in result.stderr and "on 2 hosts" in result.stderr, result
        assert "the fast" not in result.stderr, result
        return result.output()

    expected = text(TANDEM, "cpu")
    assert len(expected.split()) > 5
    assert text(EMULATED, "cuda") == expected
