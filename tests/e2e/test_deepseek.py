"""Latent attention, experts and FP8 weights give transformers' log-probabilities."""

import functools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import edit_json, published_tensors, write_model, write_reference
from tests.support.families import (
    FP8,
    QWEN3_FP8,
    QWEN3_MOE,
    QWEN3_MOE_FP8,
    V2,
    V2_LITE,
    V3,
    V3_2,
    V3_FP8,
)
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
from tests.support.routing import steady_tokens
from tests.support.shapes import ROUTER_BIAS

FAMILIES = {
    "v2-lite": V2_LITE,
    "v2": V2,
    "v3": V3,
    "v3-fp8": V3_FP8,
    "qwen3-moe": QWEN3_MOE,
    "qwen3-fp8": QWEN3_FP8,
}
# Two full chunks and a short one. The CPU expands the latent cache for the full ones.
LONG_PROMPT = random_prompt(530)
CHUNKS = ("--max-num-batched-tokens", 256, "--max-num-seqs", 1)
SHORT_PROMPT = random_prompt(37)


@dataclass(frozen=True)
class Model:
    published: Path  # for Tandem
    reference: Path  # for transformers

    def answer(self, prompt, ranks=1):
        return continue_ids(self.published, prompt, 6, *GREEDY, *FLOAT32, *CHUNKS, ranks=ranks)

    def check_exact(self, prompt, ranks):
        answer = self.answer(prompt, ranks)
        assert_greedy_parity(answer, reference_logits(self.reference, answer))
        return answer


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def write(text):
        config, folder = json.loads(text), tmp_path_factory.mktemp("model")
        tensors = published_tensors(config)
        return Model(
            write_model(folder / "published", config, tensors, dtype=None, files=3),
            write_reference(folder / "reference", config, tensors),
        )

    return lambda config: write(json.dumps(config))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 16])
@pytest.mark.parametrize("family", FAMILIES)
def test_on_any_rank_count(model_of, family, ranks):
    model_of(FAMILIES[family]).check_exact(LONG_PROMPT, ranks)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (2, "-tp 2"),
        (3, "-tp 3"),
        (5, "-tp 5"),
        (4, "-tp 2 -pp 2"),
        (4, "-tp 4 -dp 2 --enable-dp-attention"),
    ],
)
def test_v3_2_in_any_layout(model_of, ranks, layout):
    model = model_of(V3_2)
    options = (*GREEDY, *FLOAT32, "--max-num-batched-tokens", 40)
    answer = continue_ids(
        model.published, random_prompt(90), 6, *options, ranks=ranks, layout=layout
    )
    assert_greedy_parity(answer, reference_logits(model.reference, answer))


def test_v3_2_within_rounding_on_emulated_cuda(model_of, emulator):
    # In float16 and with one layer, no choice of a token or an expert is tipped here.
    model = model_of(V3_2 | {"num_hidden_layers": 1})
    options = (*GREEDY, "--dtype", "float16", "--max-num-batched-tokens", 20, "--max-num-seqs", 2)
    answer = continue_ids(
        model.published, random_prompt(45), 5, *options, ranks=2, device="emulated"
    )
    tolerance = rounding_tolerance(model.reference, answer, torch.float16)
    assert_greedy_parity(answer, reference_logits(model.reference, answer), tolerance)
    assert answer["graph_replays"] >= 2


def test_the_expanded_form_within_rounding_on_emulated_cuda(model_of, emulator):
    sizes = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    config = V3 | {key: V3_FP8[key] for key in sizes} | {"num_hidden_layers": 2}
    model = model_of(config | {"num_attention_heads": 1, "num_key_value_heads": 1})
    options = (*GREEDY, "--dtype", "float16", "--max-num-batched-tokens", 176)
    answer = continue_ids(model.published, random_prompt(360), 3, *options, device="emulated")
    tolerance = rounding_tolerance(model.reference, answer, torch.float16)
    assert_greedy_parity(answer, reference_logits(model.reference, answer), tolerance)


# With few experts, most tokens are far from a tie.
FEW = {"n_routed_experts": 12, "num_experts_per_tok": 3}
FEW |= {"first_k_dense_replace": 1, "num_hidden_layers": 3}
FEW_GROUPED = FEW | {"n_group": 4, "topk_group": 2}
FEW_QWEN = {"num_experts": 12, "num_experts_per_tok": 3}
SOME_DENSE = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
SMALL_BLOCKS = {"quantization_config": FP8["quantization_config"] | {"weight_block_size": [32, 64]}}
UNEQUAL_MSCALES = V3["rope_scaling"] | {"mscale": 1.0, "mscale_all_dim": 0.5}


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(QWEN3_MOE_FP8, id="qwen3-moe-fp8"),
        pytest.param(QWEN3_MOE | FEW_QWEN | SOME_DENSE, id="qwen3-moe-dense-layers"),
        pytest.param(QWEN3_MOE | FEW_QWEN | {"norm_topk_prob": False}, id="qwen3-moe-unnormalised"),
        pytest.param(V3 | FEW_GROUPED | {"norm_topk_prob": False}, id="v3-unnormalised"),
        pytest.param(V3 | FEW_GROUPED | {"rope_interleave": False}, id="v3-split-halves"),
        pytest.param(V3 | FEW_GROUPED | {"rope_scaling": UNEQUAL_MSCALES}, id="v3-two-mscales"),
        pytest.param(V3 | FEW_GROUPED | {"rope_scaling": None}, id="v3-no-yarn"),
        pytest.param(V3 | FEW_GROUPED | SMALL_BLOCKS, id="v3-fp8-small-blocks"),
        pytest.param(V3_2 | FP8, id="v3.2-fp8"),
        pytest.param(V2_LITE | FEW | FP8, id="v2-lite-fp8"),
        # The two norms within latent attention keep 1e-6.
        pytest.param(V2 | FEW_GROUPED | {"rms_norm_eps": 0.1}, id="v2-large-epsilon"),
        pytest.param(V2_LITE | FEW | {"first_k_dense_replace": 0}, id="v2-no-dense-layer"),
    ],
)
def test_other_settings(model_of, config):
    model_of(config).check_exact(SHORT_PROMPT, ranks=3)


def test_kimi_k2_is_v3_with_one_group_of_experts(tmp_path, model_of):
    v3 = model_of(V3 | FEW | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827})
    shutil.copytree(v3.published, tmp_path / "kimi")
    edit_json(tmp_path / "kimi/config.json", model_type="kimi_k2")
    Model(tmp_path / "kimi", v3.reference).check_exact(SHORT_PROMPT, ranks=2)


@pytest.mark.parametrize(
    "config",
    [V2 | FEW_GROUPED, V3 | FEW_GROUPED, QWEN3_MOE | FEW_QWEN],
    ids=["v2", "v3", "qwen3-moe"],
)
def test_saved_again_by_transformers(tmp_path, model_of, config):
    reference = model_of(config).reference
    reference_model(reference).save_pretrained(tmp_path)
    Model(tmp_path, reference).check_exact(SHORT_PROMPT, ranks=1)


def test_v2_normalises_in_place_of_scaling_as_its_makers_do(model_of):
    # transformers ignores this key in V2, and no published config sets it.
    model = model_of(V2 | FEW_GROUPED | {"norm_topk_prob": True})

    def normalise(_router, _inputs, outputs):
        logits, weights, experts = outputs
        return logits, weights / weights.sum(-1, keepdim=True), experts

    for layer in reference_model(model.reference, torch.float32).model.layers[1:]:
        layer.mlp.gate.register_forward_hook(normalise)
    model.check_exact(SHORT_PROMPT, ranks=1)


def without_softmax_scale(config):
    return {"rope_scaling": config["rope_scaling"] | {"mscale_all_dim": 0, "attention_factor": 1.0}}


@pytest.mark.parametrize(
    ("config", "changes", "zeroed"),
    [
        pytest.param(V2_LITE, without_softmax_scale(V2_LITE), (), id="v2-lite-yarn-scale"),
        pytest.param(V2, without_softmax_scale(V2), (), id="v2-yarn-scale"),
        pytest.param(V3, without_softmax_scale(V3), (), id="v3-yarn-scale"),
        pytest.param(V3, {"rope_interleave": False}, (), id="v3-rope-pairs"),
        pytest.param(V3_2, {"index_topk": 2048}, (), id="v3.2-indexer"),
        pytest.param(V3_2, {}, "k_norm.bias", id="v3.2-index-bias"),
        pytest.param(V3, {}, ROUTER_BIAS, id="v3-router-bias"),
        pytest.param(V2, {"topk_group": V2["n_group"]}, (), id="v2-group-limit"),
        pytest.param(V3, {"topk_group": V3["n_group"]}, (), id="v3-group-limit"),
    ],
)
def test_dropping_a_term_would_fail(tmp_path, model_of, config, changes, zeroed):
    tensors = published_tensors(config)
    for name, tensor in tensors.items():
        if name.endswith(zeroed):
            tensor.zero_()
    faulty = write_reference(tmp_path, config | changes, tensors)
    answer = model_of(config).answer(LONG_PROMPT)
    assert logprob_error(answer, reference_logits(faulty, answer)) > 500 * EXACT_TOLERANCE


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(V2_LITE | FEW, id="v2-lite"),
        pytest.param(V2 | FEW_GROUPED, id="v2"),
        pytest.param(V3 | FEW_GROUPED, id="v3"),
        pytest.param(V3_FP8 | FEW_GROUPED, id="v3-fp8"),
        pytest.param(QWEN3_MOE | FEW_QWEN, id="qwen3-moe"),
        pytest.param(QWEN3_MOE_FP8 | FEW_QWEN, id="qwen3-moe-fp8"),
        pytest.param(QWEN3_FP8, id="qwen3-fp8"),
    ],
)
def test_bfloat16_within_rounding_on_two_ranks(model_of, device, config):
    model = model_of(config)
    prompt, expected = steady_tokens(model.reference, 27, 4)
    options = (*GREEDY, "--max-num-batched-tokens", 20, "--max-num-seqs", 2)
    answer = continue_ids(model.published, prompt, 4, *options, ranks=2, device=device)
    tolerance = rounding_tolerance(model.reference, answer, torch.bfloat16)
    assert_greedy_parity(answer, reference_logits(model.reference, answer), tolerance)
    assert answer["token_ids"] == expected
    if device == "emulated":
        assert answer["graph_replays"] >= 2


@pytest.mark.parametrize(
    ("width", "ranks", "shares"),
    [
        (384, 2, [128, 256]),
        (384, 4, [0, 128, 128, 128]),
        (10944, 4, [2624, 2688, 2816, 2816]),
    ],
    ids=str,
)
def test_an_fp8_mlp_is_dealt_out_in_whole_blocks(model_of, width, ranks, shares):
    config = QWEN3_FP8 | {"num_hidden_layers": 1}
    dealt = model_of(config | {"intermediate_size": width}).check_exact(SHORT_PROMPT, ranks)
    # A rank's columns show in its size, against that of a model with one block for each rank.
    even = model_of(config | {"intermediate_size": 128 * ranks}).answer(SHORT_PROMPT, ranks)
    columns = [
        128 + (rank["weight_bytes"] - other["weight_bytes"]) / (3 * config["hidden_size"])
        for rank, other in zip(dealt["ranks"], even["ranks"], strict=True)
    ]
    assert sorted(columns) == pytest.approx(shares, abs=8)
