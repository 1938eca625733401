"""Copies a Qwen2, Qwen3.5 or Llama model for llama.cpp, with no tokenizer: to_gguf FOLDER FILE"""

import sys
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.report import read_config


def describe_qwen3_5(writer: Any, config: dict[str, Any]) -> None:
    heads, rope = config["linear_num_value_heads"], config["rope_parameters"]
    if heads != config["linear_num_key_heads"]:
        sys.exit("llama.cpp orders shared key heads otherwise; use a shape that shares none")
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])
    writer.add_full_attention_interval(config["full_attention_interval"])


def as_qwen35(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    if name.endswith("A_log"):
        tensor = -tensor.float().exp()
    elif name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor.float() + 1
    return name.replace("dt_bias", "dt_proj.bias"), tensor.squeeze()


def main(folder: Path, file: Path) -> None:
    config = read_config(folder)
    family = config["model_type"].replace("qwen3_5_text", "qwen35")
    if family not in ("qwen2", "qwen35", "llama"):
        sys.exit(f"{folder} holds a {family}; llama.cpp is measured on qwen2, qwen3_5 and llama")
    writer = gguf.GGUFWriter(file, family)
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 1e6))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if family == "qwen35":
        describe_qwen3_5(writer, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            if family == "qwen35":
                name, tensor = as_qwen35(name, tensor)
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                # Its RoPE turns neighbours, where transformers' turns a head's halves.
                tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
            if tensor.dim() == 1 or "conv1d" in name:
                writer.add_tensor(theirs, tensor.float().numpy())
            else:
                bits = tensor.bfloat16().view(torch.uint8).numpy()
                writer.add_tensor(theirs, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
