"""Holds the output of `tandem generate --json` against transformers."""

import functools
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.support.command import id_list, tandem

EXACT_TOLERANCE = 1e-3
TOP = 20
GREEDY = ("--temperature", 0)
FLOAT32 = ("--dtype", "float32")


def random_prompt(length: int, vocab_size: int = 331) -> list[int]:
    """Holds the first and last ids, which the first and last ranks embed."""
    return [0, vocab_size - 1, *random.Random(length).choices(range(vocab_size), k=length - 2)]


def continue_ids(folder: Path, prompt: list[int], count: int, *options, **launch) -> dict:
    words = ["--prompt-ids", id_list(prompt), "--max-tokens", count, "--ignore-eos"]
    answer = tandem("generate", folder, *words, "--json", "--logprobs", TOP, *options, **launch)
    answer = answer.json()
    assert answer["prompt_token_ids"] == prompt
    assert len(answer["token_ids"]) == count
    assert answer["finish_reason"] == "length"
    assert len(answer["ranks"]) == launch.get("ranks", 1)
    assert "layout" in launch or answer["layout"]["tp"] == len(answer["ranks"])
    return answer


def reference_model(folder: Path, dtype: torch.dtype = torch.float32):
    # pytest may give a later test the same path.
    return _loaded(folder, dtype, (folder / "config.json").stat().st_mtime_ns)


@functools.lru_cache(maxsize=2)
def _loaded(folder: Path, dtype: torch.dtype, _written: int):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def reference_logits(folder: Path, answer: dict, dtype=torch.float32) -> torch.Tensor:
    """[answer token, vocabulary], given Tandem's own tokens, so that one near tie ends nothing."""
    ids = torch.tensor([answer["prompt_token_ids"] + answer["token_ids"][:-1]])
    return reference_model(folder, dtype)(ids).logits[0, -len(answer["token_ids"]) :].float()


def logprob_error(answer: dict, logits: torch.Tensor) -> float:
    """The largest error in a chosen token, a listed alternative, or the list's ranking."""
    assert [step["id"] for step in answer["logprobs"]] == answer["token_ids"]
    seen, expected = [], []
    for step, row in zip(answer["logprobs"], logits.log_softmax(-1), strict=True):
        assert len({entry["id"] for entry in step["top"]}) == TOP
        seen += [entry["logprob"] for entry in (step, *step["top"], *step["top"])]
        expected += row[[entry["id"] for entry in (step, *step["top"])]].tolist()
        expected += row.topk(TOP).values.tolist()
    # Unlike Python's max, torch's keeps a NaN.
    return float((torch.tensor(seen) - torch.tensor(expected)).abs().max())


def largest_difference(logits: torch.Tensor, others: torch.Tensor) -> float:
    return float((logits.log_softmax(-1) - others.log_softmax(-1)).abs().max())


def rounding_tolerance(folder: Path, answer: dict, dtype: torch.dtype) -> float:
    """Twice what transformers itself loses by running these tokens in `dtype`."""
    exact = reference_logits(folder, answer)
    tolerance = 2 * largest_difference(exact, reference_logits(folder, answer, dtype))
    assert tolerance < exact.std() / 3, "rounding this coarse would hide a wrong answer"
    return tolerance


def assert_greedy_parity(answer: dict, logits: torch.Tensor, tolerance=EXACT_TOLERANCE) -> None:
    assert logprob_error(answer, logits) <= tolerance
    assert answer["token_ids"] == [step["top"][0]["id"] for step in answer["logprobs"]]
