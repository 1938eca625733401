"""Drafts change how many steps an answer takes, and nothing else."""

import pytest
import torch

from tests.support.checkpoints import random_weights, small_config, write_model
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

VOCAB_SIZE = 23
CONFIG = small_config(
    heads=(2, 1), head_dim=64, vocab_size=VOCAB_SIZE, max_position_embeddings=2048
)
PROMPT = random_prompt(40, VOCAB_SIZE)
SPECULATE = ["--speculate", "ngram"]
SAMPLED = ["--temperature", 1, "--seed", 5]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each token has a few likely successors, so an answer often repeats itself for a while."""
    weights = random_weights(CONFIG)
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] *= 0.05
    weights["lm_head.weight"] *= 4
    return write_model(tmp_path_factory.mktemp("model"), CONFIG, weights)


def assert_some_drafts_were_right_and_some_wrong(answer):
    assert 0 < answer["accepted_draft_tokens"] < answer["draft_tokens"]


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, "-tp 2"), (2, "-pp 2")])
@pytest.mark.parametrize(
    "sampling",
    [GREEDY, [*SAMPLED, "--top-p", 0.9, "--repetition-penalty", 1.2]],
    ids=["greedy", "sampled"],
)
def test_the_answer_is_the_same_to_the_bit(model, ranks, layout, sampling):
    plain, drafted = (
        continue_ids(model, PROMPT, 200, *sampling, *flags, ranks=ranks, layout=layout)
        for flags in ([], SPECULATE)
    )
    assert drafted["logprobs"] == plain["logprobs"]
    assert plain["draft_tokens"] == 0 < drafted["accepted_draft_tokens"]
    if sampling != GREEDY:
        assert_some_drafts_were_right_and_some_wrong(drafted)


def test_tokens_follow_the_models_distribution(model):
    """Were drafts favoured, answers would go on as they did before more often than they should."""
    surplus = variance = 0
    for seed in range(3):
        options = [*FLOAT32, *SPECULATE, "--temperature", 1, "--seed", seed]
        answer = continue_ids(model, PROMPT, 600, *options)
        assert_some_drafts_were_right_and_some_wrong(answer)
        logits = reference_logits(model, answer)
        assert logprob_error(answer, logits) <= EXACT_TOLERANCE

        text, sequel = PROMPT + answer["token_ids"], {}
        for at in range(3, len(text)):
            before = tuple(text[at - 3 : at])
            if at >= len(PROMPT) and before in sequel:
                chance = logits[at - len(PROMPT)].softmax(-1)[sequel[before]].item()
                surplus += (text[at] == sequel[before]) - chance
                variance += chance * (1 - chance)
            sequel[before] = text[at]
    assert variance > 50
    assert abs(surplus) < 4 * variance**0.5


@pytest.mark.parametrize("layout", ["-tp 2", "-pp 2"])
def test_on_emulated_cuda(model, emulator, layout):
    options = [*SAMPLED, *SPECULATE, "--dtype", "float16"]
    answer = continue_ids(model, PROMPT, 80, *options, ranks=2, layout=layout, device="emulated")
    assert_some_drafts_were_right_and_some_wrong(answer)
    error = logprob_error(answer, reference_logits(model, answer))
    assert error <= rounding_tolerance(model, answer, torch.float16)
