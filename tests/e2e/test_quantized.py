"""Quantised checkpoints give transformers' log-probabilities on their dequantised weights."""

import contextlib
import functools
import json
import math
from functools import partial

import pytest
import torch

from tests.support import makers
from tests.support.checkpoints import small_config, write_model
from tests.support.command import assert_refused, tandem
from tests.support.families import QWEN3_MOE, V3
from tests.support.reference import (
    FLOAT32,
    GREEDY,
    assert_greedy_parity,
    continue_ids,
    random_prompt,
    reference_logits,
    reference_model,
    rounding_tolerance,
)

# On 2 and 3 ranks, heads of 32 cut o_proj's groups, and the MLP's shards differ.
DENSE = small_config("qwen2", (8, 2), hidden_size=256, intermediate_size=384, vocab_size=352)
FEW_EXPERTS = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 2}
MOE = QWEN3_MOE | FEW_EXPERTS | {"num_experts": 4}
MLA = V3 | FEW_EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
MLA |= {"intermediate_size": 192, "q_lora_rank": 64, "first_k_dense_replace": 1}
MLA |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 0}
PROMPT = random_prompt(40)
ONE_TOKEN = ("--prompt-ids", "1", "--max-tokens", 1)


def projections(packer, **special):
    """`special` has other packers, or None, by the end of a module's name."""

    def packer_for(module):
        return special.get(module.rpartition(".")[2], packer if "_proj" in module else None)

    return packer_for


def compressed(form, scale_type=torch.bfloat16, **weights):
    scheme = {"quant_method": "compressed-tensors", "format": form, "ignore": ["lm_head"]}
    scheme["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return scheme, projections(
        partial(makers.compressed, form=form, scale_type=scale_type, **weights)
    )


AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 64, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "data_type": "int"}
GPTQ_8 = partial(makers.gptq, bits=8, group=32)
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
BY_LAYER = {
    "lm_head": {"quant_algo": "NVFP4"},
    "model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"},
}

FORMATS = {
    "awq": (AWQ, projections(makers.awq)),
    "gptq": (GPTQ, projections(makers.gptq)),
    "gptq-borrowed-zeros": (GPTQ, projections(partial(makers.gptq, borrow=True))),
    "gptq-v2": (
        GPTQ | {"checkpoint_format": "gptq_v2"},
        projections(partial(makers.gptq, version=2)),
    ),
    "gptq-8-by-channel": (
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
        projections(partial(makers.gptq, bits=8, group=-1)),
    ),
    "gptq-mixed": (
        GPTQ
        | {
            "lm_head": True,
            "dynamic": {"+:.*v_proj": {"bits": 8, "group_size": 32}, "-:.*up_proj": {}},
        },
        projections(makers.gptq, v_proj=GPTQ_8, up_proj=None, lm_head=makers.gptq),
    ),
    "auto-round": (
        AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"},
        projections(makers.gptq),
    ),
    "auto-round-own": (
        AUTO_ROUND
        | {
            "packing_format": "auto_round",
            "extra_config": {"o_proj": {"bits": 8, "group_size": 32}},
        },
        projections(partial(makers.gptq, version=2), o_proj=partial(GPTQ_8, version=2)),
    ),
    "auto-round-awq": (
        AUTO_ROUND | {"packing_format": "auto_round:auto_awq"},
        projections(makers.awq),
    ),
    "compressed-int4": compressed("pack-quantized", **INT4, symmetric=False),
    "compressed-int4-symmetric": compressed(
        "pack-quantized", torch.float32, **INT4 | {"group_size": 128}
    ),
    "compressed-int8-packed": compressed("pack-quantized", torch.float16, **INT8, symmetric=False),
    "compressed-int8": compressed("int-quantized", **INT8, symmetric=False),
    "compressed-fp8-by-channel": compressed("float-quantized", **FP8, strategy="channel"),
    "compressed-fp8-by-tensor": compressed("float-quantized", **FP8, strategy="tensor"),
    "compressed-fp8-in-blocks": compressed(
        "float-quantized", **FP8, strategy="block", block_structure=[64, 64]
    ),
    "compressed-nvfp4": compressed("nvfp4-pack-quantized", **FP4),
    "fp8-by-tensor": ({"quant_method": "fp8"}, projections(makers.float8_by_tensor)),
    "modelopt-nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        projections(makers.modelopt_nvfp4),
    ),
    "modelopt-mixed": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": BY_LAYER},
        projections(
            makers.modelopt_nvfp4, o_proj=makers.float8_by_tensor, lm_head=makers.modelopt_nvfp4
        ),
    ),
}
SPARSE_FORMATS = ["awq", "compressed-int4", "compressed-fp8-by-channel", "modelopt-nvfp4"]
MODELS = {"dense": DENSE, "moe": MOE, "mla": MLA}
CASES = [("dense", name) for name in FORMATS]
CASES += [(model, name) for model in ("moe", "mla") for name in SPARSE_FORMATS]


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    @functools.cache
    def write(model, name, every_expert=False):
        """With `every_expert`, no rounding can tip a router's choice."""
        config = MODELS[model] | ({"num_experts_per_tok": 4} if every_expert else {})
        return makers.write_pair(tmp_path_factory.mktemp("model"), config, *FORMATS[name])

    return write


@pytest.mark.parametrize(("model", "name"), CASES)
def test_exact_in_float32(pair_of, model, name):
    published, reference = pair_of(model, name)
    for ranks in (1, 2, 3):
        answer = continue_ids(published, PROMPT, 3, *GREEDY, *FLOAT32, ranks=ranks)
        assert_greedy_parity(answer, reference_logits(reference, answer))


@pytest.mark.parametrize(("model", "name"), CASES)
def test_a_gpu_is_within_16_bit_rounding(pair_of, emulator, model, name):
    published, reference = pair_of(model, name, every_expert=model != "dense")
    ranks = 2 if name in SPARSE_FORMATS else 1
    answer = continue_ids(published, PROMPT, 3, *GREEDY, ranks=ranks, device="emulated")
    tolerance = rounding_tolerance(reference, answer, torch.bfloat16)
    assert_greedy_parity(answer, reference_logits(reference, answer), tolerance)


def to_8_bits(_module, inputs):
    runs = inputs[0].float().unflatten(-1, (-1, 32))
    step = runs.abs().amax(-1, keepdim=True) / 127
    return ((runs / step).round() * step).flatten(-2).to(inputs[0].dtype)


@pytest.mark.parametrize("name", ["awq", "gptq-mixed", "compressed-int8", "modelopt-mixed"])
def test_the_cpu_is_within_the_rounding_of_its_inputs(pair_of, name):
    published, reference = pair_of("dense", name)
    answer = continue_ids(published, PROMPT, 3, *GREEDY, ranks=2)
    with contextlib.ExitStack() as hooks:
        for module in reference_model(reference, torch.bfloat16).modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(to_8_bits))
        tolerance = rounding_tolerance(reference, answer, torch.bfloat16)
    assert_greedy_parity(answer, reference_logits(reference, answer), tolerance)


@pytest.mark.parametrize("name", ["awq", "gptq-mixed", "compressed-int8", "modelopt-nvfp4"])
def test_takes_the_memory_that_its_config_promises(pair_of, name):
    published, _ = pair_of("dense", name)
    real, planned = (
        continue_ids(published, PROMPT, 1, "--load-format", form)["ranks"][0]["weight_bytes"]
        for form in ("safetensors", "dummy")
    )
    assert real == planned
    if name != "gptq-mixed":
        on_disk = sum(file.stat().st_size for file in published.glob("*.safetensors"))
        assert real == pytest.approx(on_disk, rel=0.03)


def test_an_mlp_is_dealt_out_in_whole_groups(tmp_path):
    config = DENSE | {"intermediate_size": 7 * 128, "num_hidden_layers": 1}
    scheme = AWQ | {"group_size": 128}
    published, reference = makers.write_pair(
        tmp_path, config, scheme, projections(partial(makers.awq, group=128))
    )
    answer = continue_ids(published, PROMPT, 2, *GREEDY, *FLOAT32, ranks=2)
    assert_greedy_parity(answer, reference_logits(reference, answer))
    first, second = (rank["weight_bytes"] for rank in answer["ranks"])
    one_group = 3 * 256 * (64 + 3)
    assert first - second == one_group + 32 * 256 * 2 * 2  # and 32 tokens of both tables


def test_modelopt_may_describe_itself_in_a_file_of_its_own(tmp_path):
    published, reference = makers.write_pair(tmp_path, DENSE, None, FORMATS["modelopt-nvfp4"][1])
    assert_refused(tandem("generate", published, *ONE_TOKEN), "q_proj.weight")
    own = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (published / "hf_quant_config.json").write_text(json.dumps(own), encoding="utf-8-sig")
    answer = continue_ids(published, PROMPT, 2, *GREEDY, *FLOAT32)
    assert_greedy_parity(answer, reference_logits(reference, answer))


@pytest.mark.parametrize(
    ("name", "part", "damage"),
    [
        ("awq", "qzeros", None),
        ("awq", "scales", lambda scales: scales[:-1]),
        ("awq", "scales", lambda scales: scales.index_fill(0, torch.tensor(1), math.nan)),
        ("awq", "qweight", lambda words: words.T),
        ("awq", "qweight", lambda words: words.float()),
        ("gptq", "g_idx", lambda index: index.flip(0)),
        ("gptq", "qzeros", lambda words: words.long()),
        ("compressed-int4", "weight_zero_point", None),
        ("compressed-int4", "weight_scale", lambda scales: scales[:, ::2]),
        ("compressed-fp8-by-channel", "weight_scale", None),
        ("compressed-nvfp4", "weight_global_scale", torch.zeros_like),
        ("modelopt-nvfp4", "weight_scale_2", None),
        ("modelopt-nvfp4", "weight_scale", lambda scales: scales.float()),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, name, part, damage):
    scheme, packer_for = FORMATS[name]
    tensors, _ = makers.quantize(DENSE, packer_for)
    damaged = f"model.layers.1.mlp.down_proj.{part}"
    tensor = tensors.pop(damaged)
    if damage:
        tensors[damaged] = damage(tensor).contiguous()
    write_model(tmp_path, DENSE | {"quantization_config": scheme}, tensors, dtype=None)
    assert_refused(tandem("generate", tmp_path, *ONE_TOKEN), damaged)


MXFP4 = compressed("mxfp4-pack-quantized", **FP4 | {"group_size": 32})[0]


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        (None, "quantization_config"),
        (GPTQ | {"group_size": 32}, "scales"),
        (GPTQ | {"bits": 8}, "qweight"),
        (AWQ, "qweight"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"bits": 3}, "3-bit gptq"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (MXFP4, "MXFP4"),
        (compressed("pack-quantized", **INT4, actorder="group")[0], "actorder"),
        (FORMATS["compressed-int4"][0] | {"transform_config": {"config_groups": 1}}, "transform"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, scheme, named):
    tensors, _ = makers.quantize(DENSE, FORMATS["gptq"][1])
    write_model(tmp_path, DENSE | {"quantization_config": scheme}, tensors, dtype=None)
    assert_refused(tandem("generate", tmp_path, *ONE_TOKEN), named)


def test_vllms_names_must_agree_with_the_checkpoint(pair_of):
    published, reference = pair_of("dense", "awq")
    for name in ("awq", "awq_marlin", "int4"):
        continue_ids(published, PROMPT, 1, "--quantization", name)
    for name in ("gptq_marlin", "fp8", "int5"):
        result = tandem("generate", published, *ONE_TOKEN, "--quantization", name)
        assert_refused(result, "already quantised")
    assert_refused(tandem("generate", reference, *ONE_TOKEN, "--quantization", "awq"), "int4")
