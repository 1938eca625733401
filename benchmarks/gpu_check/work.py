"""What a config says about the work of a step."""

from benchmarks.gpu_check.session import Json


def has_experts(config: Json) -> bool:
    return bool(config.get("num_experts_per_tok"))


def _attention_work(config: Json) -> tuple[int, int]:
    """A layer's weights, and the multiplications for one query and one key, over all heads."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if not (latent := config.get("kv_lora_rank")):
        head = config.get("head_dim") or hidden // heads
        kv_heads = config.get("num_key_value_heads", heads)
        return 2 * hidden * head * (heads + kv_heads), 2 * heads * head
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    queries, values = heads * (plain + rotary), heads * config["v_head_dim"]
    rank = config.get("q_lora_rank")
    weights = rank * (hidden + queries) if rank else hidden * queries
    weights += hidden * (latent + rotary + values) + latent * (heads * plain + values)
    return weights, queries + values  # of the expanded form, which needs the fewest


def prefill_flops(config: Json, tokens: int) -> float:
    """Of the layers' products and causal attention. Only the last token reaches the logits."""
    layers = config["num_hidden_layers"]
    widths = layers * config["intermediate_size"]
    if has_experts(config):
        used = config["num_experts_per_tok"] + (config.get("n_shared_experts") or 0)
        sparse = max(layers - config.get("first_k_dense_replace", 0), 0)
        widths += sparse * (used * config["moe_intermediate_size"] - config["intermediate_size"])
    weights, pair = _attention_work(config)
    full = layers // config.get("full_attention_interval", 1)
    if heads := config.get("linear_num_value_heads"):
        hidden, keys = config["hidden_size"], config["linear_key_head_dim"]
        values = heads * config["linear_value_head_dim"]
        inputs = 2 * (keys * config["linear_num_key_heads"] + values)
        widths += (layers - full) * (inputs + values + 3 * keys * values / hidden) / 3
        weights += hidden * pair // 2  # the output gate
    a_token = full * (weights + tokens * pair / 2) + 3 * config["hidden_size"] * widths
    return float(2 * tokens * a_token)
