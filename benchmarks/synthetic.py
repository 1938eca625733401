"""Writes a full-size model of random bf16 weights, at the disk's speed and in little memory."""

import json
import math
import random
import shutil
import string
import struct
from pathlib import Path

from tests.support.shapes import Shape, tensor_shapes

FILE_BYTES = 4 << 30
# A prime count of values, so that rows do not repeat in step with it.
NOISE_VALUES = 4_000_037
BF16_ONE = b"\x80\x3f"
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def size_of(shape: Shape) -> int:
    return 2 * math.prod(shape)


def _noise() -> bytes:
    """bf16 values of either sign, between 1/128 and 1/32."""
    data = bytearray(random.Random(0).randbytes(2 * NOISE_VALUES))
    data[1::2] = data[1::2].translate(bytes(0x3C | (byte & 0x80) for byte in range(256)))
    return bytes(data)


def _write_file(path: Path, shapes: dict[str, Shape], noise: bytes) -> None:
    entries, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + size_of(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for name, shape in shapes.items():
            block = BF16_ONE * shape[0] if name.endswith("norm.weight") else noise
            for left in range(size_of(shape), 0, -len(block)):
                file.write(memoryview(block)[:left])


def write_checkpoint(shape_folder: Path, folder: Path) -> int:
    """Fills `folder` after `shape_folder`/config.json, and returns the size of the weights."""
    shapes = tensor_shapes(json.loads((shape_folder / "config.json").read_text(encoding="utf-8")))
    total = sum(map(size_of, shapes.values()))
    if total > (free := shutil.disk_usage(folder).free):
        raise OSError(f"the weights need {total / 1e9:.1f} GB and {folder} has {free / 1e9:.1f}")

    files: dict[str, dict[str, Shape]] = {}
    written = 0
    for name, shape in shapes.items():
        files.setdefault(f"model-{written // FILE_BYTES + 1:05}.safetensors", {})[name] = shape
        written += size_of(shape)
    noise = _noise()
    for file, part in files.items():
        _write_file(folder / file, part, noise)
    weight_map = {name: file for file, part in files.items() for name in part}
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    shutil.copy(shape_folder / "config.json", folder)
    return total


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
