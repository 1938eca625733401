"""Copies a Qwen2 or Llama checkpoint for llama.cpp, with no tokenizer: to_gguf FOLDER FILE"""

import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.report import read_config


def main(folder: Path, file: Path) -> None:
    config = read_config(folder)
    family = config["model_type"]
    if family not in ("qwen2", "llama"):
        sys.exit(f"{folder} holds a {family}; llama.cpp is measured on qwen2 and llama only")
    writer = gguf.GGUFWriter(file, family)
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta", 1e6))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                # Its RoPE turns neighbours, where transformers' turns a head's halves.
                tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
            if tensor.dim() == 1:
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
