"""Small configs of the families with latent or linear attention, experts or FP8 weights.

Each keeps its published routing and RoPE settings, and shrinks the widths and the depth.
"""

from benchmarks.report import SHAPES, read_config
from tests.support.checkpoints import small_config
from tests.support.shapes import Config

FULL_V2_LITE = read_config(SHAPES / "deepseek-v2-lite")
FULL_V3 = read_config(SHAPES / "deepseek-v3")
FP8 = {"quantization_config": FULL_V3["quantization_config"]}


def _shrunk(config: Config, heads: int, **changes) -> Config:
    """No two sizes of a head are equal that could be taken for each other."""
    return {key: value for key, value in config.items() if key not in FP8} | {
        "hidden_size": 64,
        "intermediate_size": 152,
        "moe_intermediate_size": 40,
        "num_hidden_layers": config["first_k_dense_replace"] + 2,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 48,
        "qk_rope_head_dim": 32,
        "v_head_dim": 16,
        "vocab_size": 331,
        "eos_token_id": 2,
        **changes,
    }


V2_LITE = _shrunk(FULL_V2_LITE, heads=16)
V2 = _shrunk(
    FULL_V2_LITE,
    heads=8,
    q_lora_rank=96,
    n_routed_experts=160,
    topk_method="group_limited_greedy",
    n_group=8,
    topk_group=3,
    routed_scaling_factor=16.0,
)
V3 = _shrunk(FULL_V3, heads=4, q_lora_rank=96)
# Heads of the real size, so that a shard can begin within a block. Every other width is ragged.
V3_FP8 = FP8 | _shrunk(
    FULL_V3,
    heads=5,
    hidden_size=320,
    intermediate_size=448,
    moe_intermediate_size=192,
    q_lora_rank=192,
    n_routed_experts=32,
    first_k_dense_replace=1,
    num_hidden_layers=3,
    **{
        key: FULL_V3[key]
        for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    },
)

_QWEN3 = {"head_dim": 64, "max_position_embeddings": 40960, "rope_theta": 1e6}
QWEN3_MOE = small_config(
    "qwen3_moe",
    (8, 2),
    hidden_size=64,
    moe_intermediate_size=40,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
    decoder_sparse_step=1,
    mlp_only_layers=[],
    **_QWEN3,
)
QWEN3_FP8 = small_config("qwen3", (6, 3), hidden_size=192, intermediate_size=448, **_QWEN3, **FP8)
QWEN3_MOE_FP8 = (
    QWEN3_MOE | FP8 | {"hidden_size": 192, "moe_intermediate_size": 256, "num_experts": 16}
)

V3_2 = V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 24,  # so many that no token scores 0, as such ties fall either way
    "index_head_dim": 48,
    "index_topk": 24,
    "n_routed_experts": 16,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 2,
}

# Three key heads leave one of four ranks with none.
QWEN3_5 = read_config(SHAPES / "qwen3.5-27b") | {
    "hidden_size": 64,
    "intermediate_size": 152,
    "num_hidden_layers": 4,
    "full_attention_interval": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "vocab_size": 331,
    "eos_token_id": 2,
}
QWEN3_5_MOE = {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 72,
}
QWEN3_NEXT = QWEN3_5_MOE | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "intermediate_size": 152,
    "mlp_only_layers": [1],
}
