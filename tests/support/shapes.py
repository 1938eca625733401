"""The tensors that a checkpoint holds, under the names and in the types that its makers publish."""

import math
from typing import Any, NamedTuple

Config = dict[str, Any]
Shape = tuple[int, ...]
Shapes = dict[str, Shape]

VALUE_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1}
ROUTER_BIAS = "mlp.gate.e_score_correction_bias"


class Stored(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: Shape

    @property
    def size(self) -> int:
        return VALUE_BYTES[self.dtype] * math.prod(self.shape)


def expert_count(config: Config) -> int:
    return int(config.get("n_routed_experts") or config.get("num_experts") or 0)


def is_recurrent(config: Config) -> bool:
    return "linear_num_key_heads" in config


def is_linear(config: Config, layer: int) -> bool:
    """Whether the layer has Gated DeltaNet. The MTP layer, after the last, never has."""
    interval = config.get("full_attention_interval", 4)
    inner = layer < config["num_hidden_layers"]
    return is_recurrent(config) and inner and (layer + 1) % interval != 0


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _linear(name: str, rows: int, columns: int, bias: bool = False) -> Shapes:
    weight: Shapes = {f"{name}.weight": (rows, columns)}
    return weight | {f"{name}.bias": (rows,)} if bias else weight


def _attention(config: Config) -> Shapes:
    family, hidden = config["model_type"], config["hidden_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    bias = config.get("attention_bias", False)
    shapes: Shapes = {}
    if family.startswith("qwen3"):
        shapes |= {"q_norm.weight": (head,), "k_norm.weight": (head,)}
    gates = queries if is_recurrent(config) else 0
    for name, rows in (("q_proj", queries + gates), ("k_proj", keys), ("v_proj", keys)):
        shapes |= _linear(name, rows, hidden, bias or family == "qwen2")
    return shapes | _linear("o_proj", hidden, queries, bias)


def _linear_attention(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    inputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        inputs = {"qkvz": channels + values, "ba": 2 * heads}
    shapes: Shapes = {f"in_proj_{name}.weight": (rows, hidden) for name, rows in inputs.items()}
    shapes |= {"conv1d.weight": (channels, 1, 4), "A_log": (heads,), "dt_bias": (heads,)}
    shapes["norm.weight"] = (config["linear_value_head_dim"],)
    return shapes | _linear("out_proj", hidden, values)


def _indexer(config: Config) -> Shapes:
    hidden, heads, head = (config[k] for k in ("hidden_size", "index_n_heads", "index_head_dim"))
    shapes = _linear("wq_b", heads * head, config["q_lora_rank"]) | _linear("wk", head, hidden)
    shapes |= {"k_norm.weight": (head,), "k_norm.bias": (head,)}
    return shapes | _linear("weights_proj", heads, hidden)


def _latent_attention(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    latent, value = config["kv_lora_rank"], config["v_head_dim"]
    if rank := config["q_lora_rank"]:
        shapes = _linear("q_a_proj", rank, hidden) | {"q_a_layernorm.weight": (rank,)}
        shapes |= _linear("q_b_proj", heads * (plain + rotary), rank)
    else:
        shapes = _linear("q_proj", heads * (plain + rotary), hidden)
    shapes |= _linear("kv_a_proj_with_mqa", latent + rotary, hidden)
    shapes["kv_a_layernorm.weight"] = (latent,)
    shapes |= _linear("kv_b_proj", heads * (plain + value), latent)
    if "index_topk" in config:
        shapes |= _under("indexer", _indexer(config))
    return shapes | _linear("o_proj", hidden, heads * value)


def _mlp(config: Config, width: int) -> Shapes:
    hidden, bias = config["hidden_size"], config.get("mlp_bias", False)
    shapes = _linear("gate_proj", width, hidden, bias) | _linear("up_proj", width, hidden, bias)
    return shapes | _linear("down_proj", hidden, width, bias)


def _has_experts(config: Config, layer: int) -> bool:
    return (
        expert_count(config) > 0
        and layer >= config.get("first_k_dense_replace", 0)
        and layer not in config.get("mlp_only_layers", [])
        and (layer + 1) % config.get("decoder_sparse_step", 1) == 0
    )


def _layer(config: Config, layer: int) -> Shapes:
    hidden = config["hidden_size"]
    shapes: Shapes = {f"{at}_layernorm.weight": (hidden,) for at in ("input", "post_attention")}
    attention = _latent_attention if "kv_lora_rank" in config else _attention
    if is_linear(config, layer):
        shapes |= _under("linear_attn", _linear_attention(config))
    else:
        shapes |= _under("self_attn", attention(config))
    if not _has_experts(config, layer):
        return shapes | _under("mlp", _mlp(config, config["intermediate_size"]))

    experts, width = expert_count(config), config["moe_intermediate_size"]
    shapes |= _linear("mlp.gate", experts, hidden)
    if config.get("topk_method") == "noaux_tc":
        shapes[ROUTER_BIAS] = (experts,)
    if shared := config.get("n_shared_experts"):
        shapes |= _under("mlp.shared_experts", _mlp(config, shared * width))
    if shared := config.get("shared_expert_intermediate_size"):
        shapes |= _under("mlp.shared_expert", _mlp(config, shared))
        shapes |= _linear("mlp.shared_expert_gate", 1, hidden)
    for expert in range(experts):
        shapes |= _under(f"mlp.experts.{expert}", _mlp(config, width))
    return shapes


def tensor_shapes(config: Config) -> Shapes:
    """What the model runs on."""
    table = (config["vocab_size"], config["hidden_size"])
    shapes: Shapes = {"model.embed_tokens.weight": table}
    for layer in range(config["num_hidden_layers"]):
        shapes |= _under(f"model.layers.{layer}", _layer(config, layer))
    shapes["model.norm.weight"] = (config["hidden_size"],)
    if not config.get("tie_word_embeddings", False):
        shapes["lm_head.weight"] = table
    return shapes


def mtp_shapes(config: Config) -> Shapes:
    """The multi-token prediction layer. V3 stores it as one layer more than the config has."""
    hidden, layer = config["hidden_size"], config["num_hidden_layers"]
    if config.get("mtp_num_hidden_layers"):
        shapes = _under("layers.0", _layer(config, layer)) | _linear("fc", hidden, 2 * hidden)
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        return _under("mtp", shapes | {f"{name}.weight": (hidden,) for name in norms})
    if not config.get("num_nextn_predict_layers"):
        return {}
    shapes = _layer(config, layer) | _linear("eh_proj", hidden, 2 * hidden)
    for name in ("enorm", "hnorm", "shared_head.norm"):
        shapes[f"{name}.weight"] = (hidden,)
    for name in ("embed_tokens", "shared_head.head"):
        shapes |= _linear(name, config["vocab_size"], hidden)
    return _under(f"model.layers.{layer}", shapes)


def stored_tensors(config: Config) -> dict[str, Stored]:
    """All that the files hold, FP8 scales and any MTP layer included."""
    stored = {}
    for name, shape in (tensor_shapes(config) | mtp_shapes(config)).items():
        module = name.removesuffix(".weight").rpartition(".")[2]
        is_product = module.endswith(("_proj", "_mqa", "_qkv", "_qkvz", "_z", "wq_b", "wk"))
        is_product &= name.endswith(".weight") and module not in ("eh_proj", "weights_proj")
        if is_product and "quantization_config" in config:
            rows, columns = config["quantization_config"]["weight_block_size"]
            blocks = (math.ceil(shape[0] / rows), math.ceil(shape[1] / columns))
            stored[name] = Stored("F8_E4M3", shape)
            stored[f"{name}_scale_inv"] = Stored("F32", blocks)
        else:
            stored[name] = Stored("F32" if name.endswith(ROUTER_BIAS) else "BF16", shape)
    return stored
