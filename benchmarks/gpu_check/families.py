"""A small random model of each family."""

import json
import tempfile
from pathlib import Path

from benchmarks.gpu_check.session import Json, Session
from benchmarks.report import SHAPES, read_config

VOCABULARY = 1031
EXPERTS = 8
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = (
    "Qwen2",
    "Qwen3",
    "Llama",
    "Qwen3-MoE",
    "DeepSeek-V2-Lite",
    "DeepSeek-V3-FP8",
    "Qwen3.5-MoE",
    "DeepSeek-V3.2",
)
QUANTIZED: dict[str, Json] = {
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "GPTQ-int8": {"quant_method": "gptq", "bits": 8, "group_size": 64},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
REAL_WIDTHS = "Qwen2.5-7B"  # two of its layers


def _grouped_query(name: str, heads: int, kv_heads: int, head_dim: int) -> Json:
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": name.lower().replace("moe", "_moe"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 1024,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "dtype": "bfloat16",
    }


def small_config(family: str, emulated: bool, every_expert: bool) -> Json:
    """Experts begin in the first layer, as the last one's work on a prompt reaches only one logit
    row. With `every_expert`, a router weighs and orders them, but drops none.
    """
    base, _, scheme = family.partition(" as ")
    if scheme:
        whole_groups = {"hidden_size": 128} if emulated else {}
        quantized = {"quantization_config": QUANTIZED[scheme]}
        return small_config(base, emulated, every_expert) | whole_groups | quantized
    if family == REAL_WIDTHS:
        real = read_config(SHAPES / "qwen2.5-7b") | {"num_hidden_layers": 2}
        return small_config("Qwen2", emulated, every_expert) if emulated else real
    experts = {
        "num_experts_per_tok": EXPERTS if every_expert else 3,
        "moe_intermediate_size": 64 if emulated else 384,
    }
    heads = 2 if emulated else 20
    deepseek = experts | {
        "n_routed_experts": EXPERTS,
        "first_k_dense_replace": 0,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "kv_lora_rank": 64 if emulated else 512,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    v3 = {"q_lora_rank": 128 if emulated else 384, "n_group": 2, "topk_group": 2}
    qwen3_5 = read_config(SHAPES / "qwen3.5-27b") | _grouped_query("Qwen3_5Moe", heads, 1, 256)
    qwen3_5 |= {"num_experts": EXPERTS, "shared_expert_intermediate_size": 64, "eos_token_id": 1}
    qwen3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2 if emulated else 6}
    # The indexer's near ties tip as a router's do, so it too drops nothing against the CPU.
    v3_2: Json = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    v3_2 |= {"index_n_heads": 4 if emulated else 64, "index_topk": 2048 if every_expert else 24}
    own = {
        "Qwen2": _grouped_query("Qwen2", 14, 2, 64),
        "Qwen3": _grouped_query("Qwen3", 4, 2, 128),
        "Llama": _grouped_query("Llama", 3, 3, 64) | {"rope_scaling": LLAMA3_ROPE},
        "Qwen3-MoE": _grouped_query("Qwen3Moe", 4, 2, 128)
        | experts
        | {"num_experts": EXPERTS, "norm_topk_prob": True},
        "DeepSeek-V2-Lite": read_config(SHAPES / "deepseek-v2-lite") | deepseek,
        "DeepSeek-V3-FP8": read_config(SHAPES / "deepseek-v3") | deepseek | v3,
        "Qwen3.5-MoE": qwen3_5 | experts | {"full_attention_interval": 2},
        "DeepSeek-V3.2": read_config(SHAPES / "deepseek-v3") | deepseek | v3 | v3_2,
    }[family]
    return own | {
        "hidden_size": 112 if emulated else 896,
        "intermediate_size": 192 if emulated else 2432,
        "num_hidden_layers": 2,
        "vocab_size": VOCABULARY,
    }


def write_config(session: Session, family: str, *, every_expert: bool = False) -> Path:
    return _write(session, family, small_config(family, session.emulated, every_expert))


def write_short_qwen3_5(session: Session) -> Path:
    """Eight of the 27B's layers, which fit any card."""
    config = read_config(SHAPES / "qwen3.5-27b") | {"num_hidden_layers": 8}
    if session.emulated:
        config |= {"hidden_size": 32, "intermediate_size": 32, "vocab_size": VOCABULARY}
        config |= {"num_hidden_layers": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
        config |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "eos_token_id": 1}
    return _write(session, "Qwen3.5", config)


def write_as_awq(session: Session, shape: Path) -> Path:
    return _write(session, "AWQ", read_config(shape) | {"quantization_config": QUANTIZED["AWQ"]})


def _write(session: Session, name: str, config: Json) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=session.scratch))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
