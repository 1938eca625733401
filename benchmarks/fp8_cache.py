"""How far an FP8 KV cache moves a model's predictions from those of the 16-bit one."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.four_bits.quality import dump_logits
from tests.support.command import ROOT, run

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEXT = ROOT / "docs/architecture.md"
CONTEXT = 2000
LENGTH = 2400


def logprobs(model: Path, cache: str, ids: Path) -> torch.Tensor:
    out = ids.with_name("logits")
    run([*dump_logits(model, cache=cache), LENGTH, ids, out], timeout=3600).output()
    return torch.from_numpy(np.fromfile(out, np.float32).reshape(LENGTH, -1)).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help=f"a folder; by default {MODEL}")
    model = parser.parse_args().model or Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*")
    )
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT.read_text("utf-8")).ids
    with tempfile.TemporaryDirectory() as scratch:
        ids = Path(scratch, "ids")
        np.array(tokens[:LENGTH], np.int32).tofile(ids)
        exact, rounded = (logprobs(model, cache, ids) for cache in ("auto", "fp8"))
    divergences = (exact.exp() * (exact - rounded)).sum(-1)
    print(f"mean KL over the first {CONTEXT} tokens: {divergences[:CONTEXT].mean():.4f}")
    print(f"over the {LENGTH - CONTEXT} after them: {divergences[CONTEXT:].mean():.4f}")


if __name__ == "__main__":
    main()
