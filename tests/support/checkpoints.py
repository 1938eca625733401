"""Small checkpoints on disk: random ones, and ones that say what a test needs said."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.shapes import (
    ROUTER_BIAS,
    Config,
    expert_count,
    is_recurrent,
    mtp_shapes,
    stored_tensors,
    tensor_shapes,
)

Weights = dict[str, torch.Tensor]

ARCHITECTURES = {
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "llama": "LlamaForCausalLM",
}
TORCH_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}


def small_config(family: str = "qwen2", heads: tuple[int, int] = (4, 2), **changes) -> Config:
    """`heads` is (query, KV). No usual rank count divides the vocabulary, and few the FFN."""
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "hidden_size": 16 * heads[0],
        "intermediate_size": 152,
        "num_hidden_layers": 2,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": 331,
        "max_position_embeddings": 512,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
        **changes,
    }


def random_weights(config: Config, *, mtp: bool = False) -> Weights:
    """Scaled so that every term moves the logits: biases are not small, nor norms near one."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in (tensor_shapes(config) | (mtp_shapes(config) if mtp else {})).items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1 and name.endswith(".weight"):
            adds_one = is_recurrent(config) and "linear_attn" not in name
            weights[name] = (0 if adds_one else 1) + 0.3 * noise
        elif name.endswith("A_log"):
            # Most heads remember for dozens of tokens, so that a lost state shows.
            weights[name] = noise - 3.5
        elif name.endswith(("dt_bias", "conv1d.weight")):
            weights[name] = 0.5 * noise
        elif name.endswith(".bias"):
            weights[name] = 0.3 * noise
        elif name.endswith(ROUTER_BIAS):
            weights[name] = 0.1 * noise
        elif name.endswith("q_b_proj.weight"):
            # YaRN nearly doubles V3's scores, and attention that sharp magnifies all rounding.
            weights[name] = 0.5 * noise / math.sqrt(shape[1])
        else:
            weights[name] = noise / math.sqrt(shape[1])
    return weights


def write_model(
    folder: Path,
    config: Config,
    weights: Weights | None = None,
    *,
    dtype: torch.dtype | None = torch.bfloat16,
    files: int = 1,
) -> Path:
    """With several `files`, tensors are dealt out in turn, so that each layer spans them.

    With no `dtype`, each keeps its own.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = weights or random_weights(config)
    tensors = {name: value.to(dtype or value.dtype) for name, value in tensors.items()}
    if files == 1:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    weight_map = {}
    for index in range(files):
        file = f"model-{index + 1:05}-of-{files:05}.safetensors"
        part = dict(list(tensors.items())[index::files])
        save_file(part, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(part, file)
    index_file = folder / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def _block_scales(scales: torch.Tensor, shape: torch.Size, config: Config) -> torch.Tensor:
    rows, columns = config["quantization_config"]["weight_block_size"]
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return spread[: shape[0], : shape[1]]


def published_tensors(config: Config, *, mtp: bool = False) -> Weights:
    """`random_weights` as they are published. Without `mtp` that layer is NaN, so any use shows."""
    generator = torch.Generator().manual_seed(1)
    weights, layout = random_weights(config, mtp=mtp), stored_tensors(config)
    for name, weight in list(weights.items()):
        if blocks := layout.get(f"{name}_scale_inv"):
            # Up to 16 times the least that would do, so that no block's scale fits its neighbour.
            slack = 16 ** torch.rand(blocks.shape, generator=generator)
            scales = slack * weight.abs().max() / torch.finfo(torch.float8_e4m3fn).max
            weights[f"{name}_scale_inv"] = scales
            weights[name] = weight / _block_scales(scales, weight.shape, config)
    return {
        name: weights.get(name, torch.full(shape, math.nan)).to(TORCH_TYPES[dtype])
        for name, (dtype, shape) in layout.items()
    }


def dequantised(config: Config, published: Weights, names: Iterable[str]) -> Weights:
    """In float32, with scales multiplied in."""
    weights = {name: published[name].float() for name in names}
    for name, weight in weights.items():
        if (scales := published.get(f"{name}_scale_inv")) is not None:
            weights[name] = weight * _block_scales(scales, weight.shape, config)
    return weights


def write_reference(folder: Path, config: Config, published: Weights) -> Path:
    """The same model for transformers: dequantised, and with no MTP layer."""
    weights = dequantised(config, published, tensor_shapes(config))
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    return write_model(folder, plain, weights, dtype=None)


def write_multimodal(folder: Path, config: Config, tensors: Weights) -> Path:
    """A Qwen3.5 text model as Qwen publishes it. Any use of the vision tower would show."""
    tensors = dict(tensors)
    quantized = "quantization_config" in config
    for name in [name for name in tensors if name.endswith("experts.0.up_proj.weight")]:
        if quantized or name.startswith("mtp."):
            continue
        module = name.removesuffix(".0.up_proj.weight")
        gate, up, down = (
            torch.stack(
                [
                    tensors.pop(f"{module}.{i}.{part}_proj.weight")
                    for i in range(expert_count(config))
                ]
            )
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}
    tensors = {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}
    tensors["model.visual.patch_embed.proj.weight"] = torch.full((4, 3, 2, 2, 2), math.nan)
    outside = {
        key: config[key] for key in config.keys() & {"quantization_config", "tie_word_embeddings"}
    }
    outer = outside | {
        "architectures": [config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": config["model_type"].removesuffix("_text"),
        "text_config": {k: v for k, v in config.items() if k not in (*outside, "architectures")},
        "vision_config": {"hidden_size": 4},
    }
    return write_model(folder, outer, tensors, dtype=None, files=3)


def write_published(folder: Path, config: Config, tensors: Weights) -> Path:
    if config["model_type"].startswith("qwen3_5"):
        return write_multimodal(folder, config, tensors)
    return write_model(folder, config, tensors, dtype=None, files=3)


def write_scripted_model(folder: Path, config: Config, script: Sequence[int]) -> Path:
    """A model that follows each token of `script` with the next. No token may lead to two."""
    weights = random_weights(config)
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weight.zero_()
    weights["model.norm.weight"].fill_(1)
    # The layers add nothing, so the head sees the embedding: one axis for each scripted token.
    for axis, (token, follower) in enumerate(pairwise(script)):
        weights["model.embed_tokens.weight"][token] = torch.eye(config["hidden_size"])[axis]
        weights["lm_head.weight"][follower, axis] = 4
    return write_model(folder, config, weights)


def edit_json(file: Path, **changes) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
