"""How far each quantised model's predictions are from those of the bfloat16 one."""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer

from benchmarks.compare_hosts.measure import TIMEOUT_S
from benchmarks.compare_hosts.peers import peer_command
from tests.support.command import BUILD, ROOT, Words, run

LENGTH = 512
TEXTS = ("README.md", "docs/architecture.md", "docs/troubleshooting.md", "CONTRIBUTING.md")


def dump_logits(
    model: Path, quantization: str = "", ranks: int = 1, wire: str = "auto", cache: str = "auto"
) -> Words:
    return [BUILD / "bin" / "dump_logits", model, quantization, ranks, wire, cache]


def mean_divergences(model: Path, ggufs: dict[str, Path], scratch: Path) -> dict[str, float]:
    commands = {name: peer_command("llama_cpp_logits", file) for name, file in ggufs.items()}
    commands = {"int4": dump_logits(model, "int4")} | commands
    return divergences_from(dump_logits(model), commands, model, scratch)


def divergences_from(
    base: Words, commands: dict[str, Words], model: Path, scratch: Path
) -> dict[str, float]:
    """KL divergence in nats, over the whole vocabulary, for each text's first LENGTH tokens."""
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    texts = [tokenizer.encode((ROOT / name).read_text(encoding="utf-8")).ids for name in TEXTS]
    ids, out = scratch / "ids", scratch / "logits"
    np.array([text[:LENGTH] for text in texts], np.int32).tofile(ids)

    def logprobs(command: Words) -> torch.Tensor:
        run([*command, LENGTH, ids, out], timeout=TIMEOUT_S).output()
        logits = np.fromfile(out, np.float32).reshape(len(TEXTS) * LENGTH, -1)
        return torch.from_numpy(logits).log_softmax(-1)

    exact = logprobs(base)
    return {
        name: float((exact.exp() * (exact - logprobs(command))).sum(-1).mean())
        for name, command in commands.items()
    }
