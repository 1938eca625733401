"""CUDA graphs and the fast kernels, as a user meets them, on the emulator."""

from tests.support.command import DEMO, tandem
from tests.support.demo import answer_to

PROMPT = "Smile for me."


def generate(*options, **launch):
    return tandem("generate", DEMO, "-p", PROMPT, "--json", *options, device="emulated", **launch)


def test_graphs_give_the_eager_answer_on_two_ranks(emulator):
    graphed = generate(ranks=2).json()
    eager = generate("--enforce-eager", ranks=2).json()
    assert graphed["logprobs"] == eager["logprobs"]
    assert graphed["graph_replays"] >= len(graphed["token_ids"]) - 2 > 0
    assert eager["graph_replays"] == 0


def test_a_broken_fast_kernel_gives_a_warning_and_the_right_answer(emulator):
    result = generate(env={"TANDEM_EMULATOR_BROKEN": "decode::split_kernel"})
    assert result.json()["text"] == answer_to(PROMPT)
    assert result.stderr.count("the fast attention kernel gave") == 1


def test_the_plain_kernels_can_be_chosen(emulator):
    broken = {"TANDEM_EMULATOR_BROKEN": "gemv_kernel"}
    result = generate(env={"TANDEM_CUDA_KERNELS": "plain", **broken})
    assert result.json()["text"] == answer_to(PROMPT)
    assert "the fast" not in result.stderr
