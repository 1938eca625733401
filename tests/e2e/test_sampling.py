"""The sampling options mean what they mean in transformers, on any number of ranks."""

import json

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.checkpoints import small_config, write_model
from tests.support.reference import (
    EXACT_TOLERANCE,
    FLOAT32,
    GREEDY,
    continue_ids,
    logprob_error,
    random_prompt,
    reference_logits,
    reference_model,
    rounding_tolerance,
)

# Few enough tokens that an answer meets its own history often.
VOCAB_SIZE = 61
CONFIG = small_config("qwen2", (2, 1), head_dim=64, vocab_size=VOCAB_SIZE)
PROMPT = random_prompt(12, VOCAB_SIZE)

# Each setting of the filters: the options, the temperature, and transformers' equivalent.
FILTERS = {
    "none": ([], 1.3, []),
    "top-k": (["--top-k", 5], 1.0, [TopKLogitsWarper(5)]),
    "top-p": (["--top-p", 0.6], 0.8, [TopPLogitsWarper(0.6)]),
    "min-p": (["--min-p", 0.3], 1.2, [MinPLogitsWarper(0.3)]),
    "all": (
        ["--top-k", 20, "--top-p", 0.7, "--min-p", 0.2],
        0.9,
        [TopKLogitsWarper(20), TopPLogitsWarper(0.7), MinPLogitsWarper(0.2)],
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), CONFIG)


def draw(model, count, *options, ranks=1):
    return continue_ids(model, PROMPT, count, *FLOAT32, *options, ranks=ranks)


def chosen(scores, answer):
    return scores[range(len(scores)), answer["token_ids"]]


@pytest.mark.parametrize("name", FILTERS)
def test_a_seed_gives_one_answer_on_any_rank_count(model, name):
    options, temperature, warpers = FILTERS[name]
    options = [*options, "--temperature", temperature, "--seed", 7]
    answer, *others = (draw(model, 300, *options, ranks=ranks) for ranks in (1, 2, 3))
    assert [other["token_ids"] for other in others] == [answer["token_ids"]] * 2

    logits = reference_logits(model, answer)
    assert logprob_error(answer, logits) <= EXACT_TOLERANCE
    scores = logits / temperature
    for warper in warpers:
        scores = warper(None, scores)
    logprobs = scores.log_softmax(-1)
    assert chosen(logprobs, answer).isfinite().all(), "a token that the filters exclude was drawn"
    # Draws from the right distribution have its entropy as their mean surprise.
    probabilities, surprise = logprobs.exp(), -logprobs.nan_to_num(neginf=0)
    entropy = (probabilities * surprise).sum(-1)
    variance = (probabilities * surprise**2).sum(-1) - entropy**2
    assert (chosen(surprise, answer) - entropy).sum().abs() < 4 * variance.sum().sqrt()


def test_without_a_seed_ranks_agree_and_answers_differ(model):
    answers = [draw(model, 200, "--temperature", 1, ranks=2) for _ in range(2)]
    assert answers[0]["token_ids"] != answers[1]["token_ids"]
    # A rank that went on from another token would spoil every later log-probability.
    for answer in answers:
        assert logprob_error(answer, reference_logits(model, answer)) <= EXACT_TOLERANCE


@pytest.mark.parametrize("ranks", [1, 3])
def test_repetition_penalty(model, ranks):
    def transformers_answer(penalty):
        ids = reference_model(model).generate(
            torch.tensor([PROMPT]), max_new_tokens=40, repetition_penalty=penalty, eos_token_id=None
        )
        return ids[0, len(PROMPT) :].tolist()

    answer = draw(model, 40, *GREEDY, "--repetition-penalty", 1.5, ranks=ranks)
    assert answer["token_ids"] == transformers_answer(1.5) != transformers_answer(1.0)
    assert logprob_error(answer, reference_logits(model, answer)) <= EXACT_TOLERANCE


def test_presence_and_frequency_penalties_count_the_answer(model, device):
    options = ["--presence-penalty", 0.7, "--frequency-penalty", 0.4, "--dtype", "float16"]
    answer = continue_ids(model, PROMPT, 40, *GREEDY, *options, ranks=2, device=device)
    logits = reference_logits(model, answer)
    drawn = torch.nn.functional.one_hot(torch.tensor(answer["token_ids"]), VOCAB_SIZE)
    counts = drawn.cumsum(0) - drawn
    scores = logits - 0.7 * (counts > 0) - 0.4 * counts

    tolerance = rounding_tolerance(model, answer, torch.float16)
    assert (scores.max(-1).values - chosen(scores, answer)).max() <= tolerance
    assert (logits.max(-1).values - chosen(logits, answer)).max() > 10 * tolerance


def test_defaults_come_from_generation_config(tmp_path, model):
    defaults = {"temperature": 0.7, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.3}
    flags = [word for key in defaults for word in (f"--{key.replace('_', '-')}", defaults[key])]
    configured = write_model(tmp_path, CONFIG)
    (configured / "generation_config.json").write_text(json.dumps({"do_sample": True, **defaults}))

    expected = draw(model, 40, "--seed", 3, *flags)["token_ids"]
    assert draw(configured, 40, "--seed", 3)["token_ids"] == expected
    assert draw(configured, 40, "--seed", 4)["token_ids"] != expected
    assert draw(configured, 40, "--seed", 3, "--top-k", 2)["token_ids"] != expected
