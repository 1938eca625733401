"""Every layout gives the log-probabilities of one rank."""

import json

import pytest
import torch

from tests.support.checkpoints import published_tensors, write_model, write_reference
from tests.support.command import DEMO, TANDEM, id_list, run, tandem
from tests.support.demo import WHO, answer_to
from tests.support.families import QWEN3_MOE, V3
from tests.support.reference import (
    EXACT_TOLERANCE,
    FLOAT32,
    GREEDY,
    TOP,
    assert_greedy_parity,
    continue_ids,
    random_prompt,
    reference_logits,
    rounding_tolerance,
)
from tests.support.routing import steady_tokens

PROMPT = random_prompt(150)
EXACT = (*GREEDY, *FLOAT32, "--max-num-batched-tokens", 64)
DP_ATTENTION = "--enable-dp-attention"
EXPERTS = "--enable-expert-parallel"


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("v3"), V3, published_tensors(V3), dtype=None)


def assert_same(answer, expected):
    def logprobs(of):
        return [top["logprob"] for step in of["logprobs"] for top in step["top"]]

    assert answer["token_ids"] == expected["token_ids"]
    assert logprobs(answer) == pytest.approx(logprobs(expected), abs=EXACT_TOLERANCE / 10)


def flags_of(layout):
    sizes = [f"-{name} {layout[name]}" for name in ("tp", "pp", "dp") if layout[name] > 1]
    switches = [DP_ATTENTION] * layout.get("dp_attention", 0) + [EXPERTS] * layout.get(
        "expert_parallel", 0
    )
    return " ".join(sizes + switches)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (16, "-tp 16"),
        (16, "-tp 8 -pp 2"),
        (16, f"-tp 16 -dp 8 {DP_ATTENTION}"),
        (8, f"-tp 8 -dp 8 {DP_ATTENTION}"),
        (8, f"-tp 4 -pp 2 -dp 2 {DP_ATTENTION} {EXPERTS}"),
        (3, f"-tp 3 {EXPERTS}"),
        (3, "-pp 3"),
    ],
)
def test_deepseek_v3(v3, ranks, layout):
    answer = continue_ids(v3, PROMPT, 6, *EXACT, ranks=ranks, layout=layout)
    assert flags_of(answer["layout"]) == layout
    assert_same(answer, continue_ids(v3, PROMPT, 6, *EXACT))


def test_vllms_dp_with_expert_parallel_shares_the_experts(v3):
    answer = continue_ids(v3, PROMPT, 6, *EXACT, ranks=16, layout=f"-tp 1 -dp 16 {EXPERTS}")
    assert flags_of(answer["layout"]) == f"-tp 16 -dp 16 {DP_ATTENTION} {EXPERTS}"
    assert_same(answer, continue_ids(v3, PROMPT, 6, *EXACT))


def test_dp_attention_divides_the_cache(v3):
    def cache_room(layout):
        # Each request holds the same pages from its prompt's end to its own, so that the peak does
        # not depend on when each began.
        words = ("--input-len", 257, "--output-len", 15, "--batch-size", 4, "--repeat", 1, "--json")
        ranks = tandem("bench", v3, *words, ranks=4, layout=layout).json()["ranks"]
        return max(rank["kv_bytes"] for rank in ranks)

    assert 4 * cache_room(f"-tp 4 {DP_ATTENTION}") == cache_room("-tp 4")


def test_two_groups_on_two_hosts(hosts, v3):
    words = [TANDEM, "generate", v3, "--prompt-ids", id_list(PROMPT), "--max-tokens", 6, *EXACT]
    words += ["--ignore-eos", "--json", "--logprobs", TOP, "--hosts", "a:2,b:2", "-tp", 2, "-dp", 2]
    answer = run(hosts.on("a", *words), env=hosts.env).json()
    assert [rank["host"] for rank in answer["ranks"]] == ["a", "a", "b", "b"]
    assert_same(answer, continue_ids(v3, PROMPT, 6, *EXACT))


@pytest.mark.parametrize("layout", ["-pp 2", "-dp 2", "-tp 2 -pp 2"])
def test_the_layout_alone_starts_its_ranks(layout):
    result = tandem("generate", DEMO, "-p", WHO, "--json", layout=layout).json()
    assert flags_of(result["layout"]) == layout
    assert result["text"] == answer_to(WHO)


FEW = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
SMALL_V3 = V3 | FEW | {"first_k_dense_replace": 1, "num_hidden_layers": 3}
SMALL_QWEN = QWEN3_MOE | {"num_experts": 12, "num_experts_per_tok": 3}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A config's checkpoint and reference, a prompt and its answer."""
    made = {}

    def make(config):
        if config["model_type"] not in made:
            folder, tensors = tmp_path_factory.mktemp("small"), published_tensors(config)
            model = write_model(folder / "published", config, tensors, dtype=None)
            reference = write_reference(folder / "reference", config, tensors)
            made[config["model_type"]] = model, reference, *steady_tokens(reference, 27, 4)
        return made[config["model_type"]]

    return make


@pytest.mark.parametrize(
    ("config", "ranks", "layout"),
    [
        pytest.param(SMALL_V3, 4, "-tp 2 -pp 2", id="stages"),
        pytest.param(SMALL_V3, 3, f"-tp 3 {EXPERTS}", id="experts"),
        pytest.param(SMALL_V3, 2, f"-tp 2 {DP_ATTENTION}", id="mla-dp-attention"),
        pytest.param(SMALL_V3, 4, f"-tp 4 -dp 2 {DP_ATTENTION}", id="dp-attention-in-pairs"),
        pytest.param(SMALL_V3, 4, f"-pp 2 -dp 2 {EXPERTS}", id="dp-attention-in-stages"),
        pytest.param(SMALL_QWEN, 2, f"-tp 2 {DP_ATTENTION} {EXPERTS}", id="dp-attention"),
        pytest.param(SMALL_QWEN, 4, "-tp 2 -dp 2", id="replicas"),
    ],
)
def test_on_emulated_cuda(small, emulator, config, ranks, layout):
    model, reference, prompt, expected = small(config)
    options = (*GREEDY, "--max-num-batched-tokens", 20)
    answer = continue_ids(model, prompt, 4, *options, ranks=ranks, layout=layout, device="emulated")
    tolerance = rounding_tolerance(reference, answer, torch.bfloat16)
    assert_greedy_parity(answer, reference_logits(reference, answer), tolerance)
    assert answer["token_ids"] == expected
    assert answer["graph_replays"] >= 2


def test_an_impossible_layout_is_refused_with_the_possible_ones():
    result = tandem("generate", DEMO, "-p", WHO, ranks=4, layout="-tp 3")
    assert result.status == 2
    (error,) = result.errors()
    assert all(json.dumps(flags) in error for flags in ("-tp 4", "-tp 2 -pp 2", "-tp 2 -dp 2"))
