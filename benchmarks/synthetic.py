"""Writes a full-size model of random weights, at the disk's speed and in little memory."""

import functools
import json
import math
import random
import shutil
import string
import struct
from pathlib import Path

from benchmarks.report import read_config
from tests.support.shapes import Config, Stored, expert_count, stored_tensors

FILE_BYTES = 4 << 30
# A prime count of values, so that rows do not repeat in step with it.
NOISE_VALUES = 4_000_037
BF16_ONE = b"\x80\x3f"
FP8_SCALE = 2.0**-12
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def _noise(width: int, top_bits: int, random_top_bits: int) -> bytes:
    """Values of `width` bytes, random but for the given bits of the most significant byte."""
    data = bytearray(random.Random(0).randbytes(width * NOISE_VALUES))
    tops = slice(width - 1, None, width)
    data[tops] = data[tops].translate(bytes(top_bits | (b & random_top_bits) for b in range(256)))
    return bytes(data)


def _pattern(name: str, tensor: Stored, config: Config) -> bytes:
    """What fills a tensor, repeated. Weights have either sign, and lie between 1/128 and 1/32."""
    if name.endswith("norm.weight"):
        return BF16_ONE * tensor.shape[0]
    if tensor.dtype == "F32":
        return struct.pack("<f", FP8_SCALE) * math.prod(tensor.shape)
    if tensor.dtype == "F8_E4M3":
        return _noise(1, 0x60, 0x8F)  # 32 to 120
    if name.endswith("embed_tokens.weight") and expert_count(config):
        # 1/2 to 2. Were the context to outweigh the token, a whole prompt would share few experts.
        return _noise(2, 0x3F, 0x80)
    return _noise(2, 0x3C, 0x80)


def _write_file(path: Path, tensors: dict[str, Stored], config: Config, hollow: bool) -> None:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        begin, end = end, end + tensor.size
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [begin, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        if hollow:
            file.truncate(file.tell() + end)
            return
        for name, tensor in tensors.items():
            block = _pattern(name, tensor, config)
            for left in range(tensor.size, 0, -len(block)):
                file.write(memoryview(block)[:left])


def write_weights(config: Config, folder: Path, *, files: int = 0, hollow: bool = False) -> int:
    """Fills `folder` after `config`, and returns the size of the weights.

    Without `files`, each file holds about 4 GiB. A `hollow` file is a header and then a hole.
    """
    tensors = stored_tensors(config)
    total = sum(tensor.size for tensor in tensors.values())
    if not hollow and total > (free := shutil.disk_usage(folder).free):
        raise OSError(f"the weights need {total / 1e9:.1f} GB and {folder} has {free / 1e9:.1f}")

    file_bytes = math.ceil(total / files) if files else FILE_BYTES
    parts: dict[str, dict[str, Stored]] = {}
    written = 0
    for name, tensor in tensors.items():
        parts.setdefault(f"model-{written // file_bytes + 1:05}.safetensors", {})[name] = tensor
        written += tensor.size
    for file, part in parts.items():
        _write_file(folder / file, part, config, hollow)
    weight_map = {name: file for file, part in parts.items() for name in part}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config))
    return total


def write_checkpoint(shape_folder: Path, folder: Path) -> int:
    """`write_weights` for the config.json in `shape_folder`."""
    return write_weights(read_config(shape_folder), folder)


def write_tokenizer(folder: Path, size: int) -> None:
    """A byte-level BPE of `size` tokens, laid out as Qwen's and with tokens of like length."""
    # GPT-2's alphabet: the printable bytes stand for themselves, and the rest follow U+00FF.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    vocab = {token: index for index, token in enumerate(alphabet)}
    pieces, merges, rng = [*string.ascii_letters, "Ġ"], [], random.Random(0)
    while len(vocab) < size:
        left, right = rng.choice(pieces), rng.choice(pieces)
        if (token := left + right) not in vocab:
            vocab[token] = len(vocab)
            merges.append([left, right])
            if len(token) <= 5:
                pieces.append(token)

    split = {"type": "Split", "pattern": {"Regex": QWEN_SPLIT}, "behavior": "Isolated"}
    options = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    byte_level = {"type": "ByteLevel", **options}
    steps = [split | {"invert": False}, byte_level]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    text = json.dumps(tokenizer, ensure_ascii=False, indent=2)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
