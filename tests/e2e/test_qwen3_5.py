"""Qwen3.5, its successors and Qwen3-Next give transformers' log-probabilities."""

import functools
import json
from pathlib import Path

import pytest
import torch

from benchmarks.report import SHAPES
from tests.support import makers
from tests.support.checkpoints import (
    published_tensors,
    write_model,
    write_multimodal,
    write_published,
    write_reference,
)
from tests.support.command import DEMO, ROOT, TANDEM, assert_refused, run, tandem
from tests.support.families import FP8, QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from tests.support.reference import (
    EXACT_TOLERANCE,
    FLOAT32,
    GREEDY,
    assert_greedy_parity,
    continue_ids,
    logprob_error,
    random_prompt,
    reference_logits,
    reference_model,
    rounding_tolerance,
)
from tests.text.text_support import published

FAMILIES = {"dense": QWEN3_5, "moe": QWEN3_5_MOE, "next": QWEN3_NEXT}
CHUNK = 50
PROMPT = random_prompt(2 * CHUNK + 2)  # the last chunk is shorter than the convolution
CHUNKS = ("--max-num-batched-tokens", CHUNK, "--max-num-seqs", 1)


@pytest.fixture(scope="module")
def folders_of(tmp_path_factory):
    """Tandem's folder, and transformers'."""

    @functools.cache
    def write(text):
        config, folder = json.loads(text), tmp_path_factory.mktemp("model")
        tensors = published_tensors(config)
        return (
            write_published(folder / "published", config, tensors),
            write_reference(folder / "reference", config, tensors),
        )

    return lambda config: write(json.dumps(config))


def exact_answer(folder: Path, **launch):
    return continue_ids(folder, PROMPT, 6, *GREEDY, *FLOAT32, *CHUNKS, **launch)


def check_exact(folder: Path, reference: Path, **launch):
    answer = exact_answer(folder, **launch)
    assert_greedy_parity(answer, reference_logits(reference, answer))


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), (2, "-tp 2"), (3, "-tp 3"), (4, "-tp 4"), (4, "-tp 2 -pp 2")]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_in_any_layout(folders_of, family, ranks, layout):
    check_exact(*folders_of(FAMILIES[family]), ranks=ranks, layout=layout)


@pytest.mark.parametrize(
    "layout", ["-tp 4 -dp 2 --enable-dp-attention --enable-expert-parallel", "-pp 4"]
)
def test_with_dp_attention_or_a_stage_for_each_layer(folders_of, layout):
    check_exact(*folders_of(QWEN3_5_MOE), ranks=4, layout=layout)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
SMALL_BLOCKS = {"quantization_config": FP8["quantization_config"] | {"weight_block_size": [32, 32]}}


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(QWEN3_5 | FP8 | {"hidden_size": 160}, id="fp8"),
        pytest.param(QWEN3_5_MOE | SMALL_BLOCKS, id="moe-fp8"),
        pytest.param(QWEN3_NEXT | FP8, id="next-fp8"),
        pytest.param(QWEN3_5 | {"tie_word_embeddings": True}, id="tied"),
        pytest.param(QWEN3_5 | {"rope_parameters": QWEN3_5["rope_parameters"] | YARN}, id="yarn"),
    ],
)
def test_other_settings(folders_of, config):
    check_exact(*folders_of(config), ranks=2)


def test_saved_again_by_transformers(tmp_path, folders_of):
    _, reference = folders_of(QWEN3_5_MOE)
    reference_model(reference).save_pretrained(tmp_path)
    check_exact(tmp_path, reference)


def test_awq_with_its_gates_in_16_bits(tmp_path):
    config = QWEN3_5 | {"hidden_size": 128, "intermediate_size": 192, "linear_value_head_dim": 32}
    kept = ("in_proj_a", "in_proj_b")
    tensors, dense = makers.quantize(
        config, lambda module: "_proj" in module and not module.endswith(kept) and makers.awq
    )
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": kept}
    folder = write_multimodal(tmp_path / "awq", config | {"quantization_config": scheme}, tensors)
    check_exact(folder, write_model(tmp_path / "dense", config, dense, dtype=None), ranks=2)


def forget_at_chunk_edges(layer):
    whole = layer.linear_attn.forward

    def in_chunks(hidden_states, **_):
        return torch.cat([whole(chunk) for chunk in hidden_states.split(CHUNK, 1)], 1)

    layer.linear_attn.forward = in_chunks


def hold_output_gate(layer):
    layer.self_attn.q_proj.weight.data.unflatten(0, (-1, 2, QWEN3_5["head_dim"]))[:, 1] = 0


def hold_shared_gate(layer):
    layer.mlp.shared_expert_gate.weight.data.zero_()


@pytest.mark.parametrize(
    ("fault", "layer"), [(forget_at_chunk_edges, 0), (hold_output_gate, 2), (hold_shared_gate, 1)]
)
def test_dropping_a_term_would_fail(tmp_path, folders_of, fault, layer):
    faulty = write_reference(tmp_path, QWEN3_5_MOE, published_tensors(QWEN3_5_MOE))
    fault(reference_model(faulty).model.layers[layer])
    answer = exact_answer(folders_of(QWEN3_5_MOE)[0])
    assert logprob_error(answer, reference_logits(faulty, answer)) > 100 * EXACT_TOLERANCE


# With every expert chosen, rounding cannot tip a router's near ties.
ALL_EXPERTS = {"num_experts": 3, "num_hidden_layers": 3}
REAL_HEADS = {"head_dim": 256, "num_attention_heads": 2, "num_hidden_layers": 3}
REAL_HEADS |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
REAL_HEADS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.mark.parametrize(
    "config",
    [QWEN3_5 | REAL_HEADS, QWEN3_5_MOE | ALL_EXPERTS, QWEN3_NEXT | ALL_EXPERTS],
    ids=FAMILIES,
)
def test_bfloat16_within_rounding_on_two_ranks(folders_of, device, config):
    folder, reference = folders_of(config)
    options = (*GREEDY, "--max-num-batched-tokens", 20, "--max-num-seqs", 2)
    answer = continue_ids(folder, random_prompt(45), 5, *options, ranks=2, device=device)
    tolerance = rounding_tolerance(reference, answer, torch.bfloat16)
    assert_greedy_parity(answer, reference_logits(reference, answer), tolerance)
    assert device == "cpu" or answer["graph_replays"] >= 2


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("Qwen3.5-27B", 53.8),
        ("Qwen3.5-35B-A3B", 69.3),
        ("Qwen3.6-27B-NVFP4", 20),
        ("DeepSeek-V3.2", 675),
    ],
)
def test_published_configs_are_planned(name, gigabytes):
    cluster = ROOT / "configs/clusters/2x8-h100-infiniband.yaml"
    words = ["plan", published(f"../newer-models/{name}"), "--cluster", cluster, "--json"]
    (layout, *_) = run([TANDEM, *words, "-pp", 16]).json()["layouts"]
    held = sum(rank["weight_bytes"] for rank in layout["ranks"])
    assert held == pytest.approx(gigabytes * 1e9, rel=0.03)


def test_fewer_requests_run_at_once_where_their_states_would_not_fit(folders_of):
    words = ["bench", folders_of(QWEN3_5)[0], "--input-len", 2, "--output-len", 2, "--repeat", 1]
    words += ["--batch-size", 200]
    words += ["--max-model-len", 64, "--max-num-batched-tokens", 16]
    assert "recurrent state of" not in tandem(*words).stderr
    result = tandem(*words, "--memory-limit", "12M")
    assert result.status == 0 and "memory holds the recurrent state of" in result.stderr


def test_a_recurrent_model_cannot_draft():
    words = ("-p", "a", "--load-format", "dummy", "--speculate", SHAPES / "qwen3.5-0.8b")
    assert_refused(tandem("generate", DEMO, *words), "the draft model", "--speculate mtp")


@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        ({"layer_types": ["linear_attention"]}, "layer_types lists 1"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ({"linear_num_value_heads": 4}, "must divide"),
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim"),
    ],
)
def test_a_wrong_config_is_refused(tmp_path, changes, mention):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_5 | changes))
    assert_refused(tandem("generate", tmp_path, "--prompt-ids", 1), mention)
