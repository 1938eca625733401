"""Drafts change how many steps an answer takes, and nothing else."""

import json

import pytest
import torch

from tests.support.checkpoints import edit_json, random_weights, small_config, write_model
from tests.support.command import DEMO, assert_refused, tandem
from tests.support.demo import STORY, WHO, answer_to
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
SAMPLED = ["--temperature", 1, "--seed", 5]


def drafts(method="draft_model", **more):
    """A fixed number, as one that follows the clock would make the tests' counts vary."""
    config = {"method": method, "num_speculative_tokens": 4, "adaptive": False, **more}
    return ["--speculative-config", json.dumps(config, default=str)]


def target_weights():
    """Each token has a few likely successors, so an answer often repeats itself for a while."""
    weights = random_weights(CONFIG)
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] *= 0.05
    weights["lm_head.weight"] *= 4
    return weights


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), CONFIG, target_weights())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The target's first layer, with a vocabulary that has more padding."""
    config = CONFIG | {"num_hidden_layers": 1, "vocab_size": VOCAB_SIZE + 9}
    weights = {name: weight for name, weight in target_weights().items() if ".1." not in name}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = torch.cat([weights[name], 9 * weights[name][:9]])
    return write_model(tmp_path_factory.mktemp("small"), config, weights)


@pytest.fixture(params=["ngram", "draft_model"])
def source(request, small):
    return drafts("ngram") if request.param == "ngram" else drafts(model=small)


def assert_some_drafts_were_right_and_some_wrong(answer):
    assert 0 < answer["accepted_draft_tokens"] < answer["draft_tokens"]


PENALTIES = ["--repetition-penalty", 1.2, "--frequency-penalty", 0.05, "--presence-penalty", 0.3]


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, "-tp 2"), (2, "-pp 2")])
@pytest.mark.parametrize(
    "sampling", [GREEDY, [*SAMPLED, "--top-p", 0.9, *PENALTIES]], ids=["greedy", "sampled"]
)
def test_the_answer_is_the_same_to_the_bit(model, source, ranks, layout, sampling):
    plain, drafted = (
        continue_ids(model, PROMPT, 200, *sampling, *flags, ranks=ranks, layout=layout)
        for flags in ([], source)
    )
    assert drafted["logprobs"] == plain["logprobs"]
    assert plain["draft_tokens"] == 0 < drafted["accepted_draft_tokens"]
    if sampling != GREEDY:
        assert_some_drafts_were_right_and_some_wrong(drafted)


def test_a_model_that_drafts_for_itself_is_always_right(model):
    """So the drafter has the target's noise, penalties and whole context, however it is cut."""
    options = [*SAMPLED, *PENALTIES, "--top-k", 9, "--max-num-batched-tokens", 16]
    answer = continue_ids(model, PROMPT, 200, *options, *drafts(model=model))
    assert answer["accepted_draft_tokens"] == answer["draft_tokens"] > 150


@pytest.mark.parametrize("asked", [["--speculate", DEMO], drafts(model=DEMO, quantization="int8")])
def test_the_demo_drafts_for_itself(asked):
    answer = tandem("generate", DEMO, "-p", WHO, "--json", *asked, ranks=2).json()
    assert answer["text"] == answer_to(WHO)
    first, second = (rank["weight_bytes"] for rank in answer["ranks"])
    assert first > 1.5 * second, "one rank holds the draft model"


def test_a_draft_model_with_other_tokens_is_refused(demo_copy):
    def result():
        return tandem(
            "generate", DEMO, "-p", WHO, "--speculate", demo_copy, "--load-format", "dummy"
        )

    size = json.loads((DEMO / "config.json").read_text())["vocab_size"]
    edit_json(demo_copy / "config.json", vocab_size=size + 5000)
    assert result().status == 0
    edit_json(demo_copy / "config.json", vocab_size=300)
    assert_refused(result(), "the draft model", "token 300 is missing", "tokenizer")

    edit_json(demo_copy / "config.json", vocab_size=size)
    file = demo_copy / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(tokenizer))
    assert_refused(result(), 'is "b"', 'is "a"')


@pytest.mark.parametrize(
    ("words", "mention"),
    [
        (["--speculate", "./ngrams"], "the draft model"),
        (drafts(), "no draft model was given"),
        (drafts("ngram", num_speculative_tokens=0), "num_speculative_tokens"),
        (["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", "x"], "EAGLE"),
    ],
)
def test_a_wrong_option_is_refused(words, mention):
    assert_refused(tandem("generate", DEMO, "-p", WHO, *words), mention)


def test_tokens_follow_the_models_distribution(model):
    """Were drafts favoured, answers would go on as they did before more often than they should."""
    surplus = variance = 0
    for seed in range(3):
        options = [*FLOAT32, *drafts("ngram"), "--temperature", 1, "--seed", seed]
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
def test_on_emulated_cuda(model, source, emulator, layout):
    options = [*SAMPLED, *source, "--dtype", "float16"]
    answer = continue_ids(model, PROMPT, 80, *options, ranks=2, layout=layout, device="emulated")
    assert_some_drafts_were_right_and_some_wrong(answer)
    assert answer["graph_replays"] > 0
    error = logprob_error(answer, reference_logits(model, answer))
    assert error <= rounding_tolerance(model, answer, torch.float16)


def test_a_long_prompt_runs_as_micro_batches_on_emulated_cuda(model, small, emulator):
    options = [*GREEDY, *drafts(model=small), "--dtype", "float16"]
    answer = continue_ids(
        model, random_prompt(301, VOCAB_SIZE), 8, *options, ranks=2, device="emulated"
    )
    error = logprob_error(answer, reference_logits(model, answer))
    assert error <= rounding_tolerance(model, answer, torch.float16)


def test_a_prompt_joins_a_step_that_is_queued_behind_drafts_on_emulated_cuda(emulator):
    def line(url, **body):
        return json.dumps({"custom_id": "a", "method": "POST", "url": url, "body": body})

    def question(text, tokens):
        messages = [{"role": "user", "content": text}]
        return line("/v1/chat/completions", messages=messages, max_tokens=tokens, temperature=0)

    long_prompt = line("/v1/completions", prompt=list(range(280)), max_tokens=1)
    lines = "\n".join([question(STORY, 40), question(WHO, 6), long_prompt]).encode()
    options = [*drafts(model=DEMO), "--max-num-seqs", 2]
    results = tandem("batch", DEMO, "-i", "-", *options, stdin=lines, ranks=2, device="emulated")
    story = json.loads(results.output().splitlines()[0])["response"]["body"]
    assert story["usage"]["completion_tokens"] == 40
    assert answer_to(STORY).startswith(story["choices"][0]["message"]["content"])
