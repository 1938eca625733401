"""Copies a bfloat16 Qwen2 checkpoint for llama.cpp, with no tokenizer: to_gguf FOLDER FILE"""

import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.report import read_config


def main(folder: Path, file: Path) -> None:
    config = read_config(folder)
    if config["model_type"] != "qwen2":
        sys.exit(f"{folder} holds a {config['model_type']}; llama.cpp is measured on qwen2 only")
    writer = gguf.GGUFWriter(file, "qwen2")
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

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config["num_hidden_layers"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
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
