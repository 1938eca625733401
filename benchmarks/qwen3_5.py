"""Runs Qwen3.5's shapes on the CPU with random weights: the 0.8B's speed on one core and on two,
and the memory of the 27B in 4 bits on two ranks, which takes 16 GB.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.real_widths import TIMEOUT_S, read_bandwidth
from benchmarks.report import RESULTS, SHAPES, print_table, read_config, save
from benchmarks.synthetic import write_weights
from tests.support.command import TANDEM, run, tandem

INPUT_LEN, OUTPUT_LEN = 512, 32
Figures = dict[str, Any]


def peer(name: str, *words: object, cores: int = 2) -> str:
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    line = ["taskset", "-c", cpus, sys.executable, "-m", f"benchmarks.peers.{name}", *words]
    return run(line, timeout=TIMEOUT_S).output()


def speed(folder: Path, cores: int, options: argparse.Namespace) -> Figures:
    words = ["--input-len", INPUT_LEN, "--output-len", OUTPUT_LEN, "--threads", cores]
    before = read_bandwidth(cores, options)
    bench = tandem("bench", folder, *words, "--repeat", 3, "--json", timeout=TIMEOUT_S).json()
    bandwidth = (before + read_bandwidth(cores, options)) / 2
    read = bench["ranks"][0]["decode_bytes"] * bench["decode_tok_s"]
    figures = {
        "Decode, tokens/s": bench["decode_tok_s"],
        "Weights and state read, GB/s": read / 1e9,
        "Share of the read bandwidth, %": 100 * read / bandwidth,
        "Prefill, tokens/s": bench["prefill_tok_s"],
    }
    if options.peers:
        load = f"1,{INPUT_LEN},1"
        (theirs,) = json.loads(peer("llama_cpp_speed", folder / "model.gguf", load, cores=cores))
        figures["llama.cpp's prefill, tokens/s"] = theirs["prefill_tok_s"]
    return figures


def memory() -> list[Figures]:
    """The prompt fills one step, and so the workspace."""
    words = [SHAPES / "qwen3.5-27b", "--quantization", "int4", "--max-num-batched-tokens", 64]
    words += ["--max-model-len", 128, "--max-num-seqs", 1, "--no-enable-prefix-caching", "--json"]
    plan = run([TANDEM, "plan", *words, "-n", 2, "-tp", 2, "--device", "cpu"]).json()
    words += ["--load-format", "dummy", "--input-len", 64, "--output-len", 8, "--repeat", 1]
    bench = tandem("bench", *words, ranks=2, timeout=TIMEOUT_S).json()
    parts = ("weight_bytes", "workspace_bytes", "cache_bytes")
    return [
        {"planned": sum(planned[part] for part in parts), "peak": rank["peak_rss_bytes"]}
        for planned, rank in zip(plan["layouts"][0]["ranks"], bench["ranks"], strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run qwen3_5", description=__doc__)
    parser.add_argument("--peers", action="store_true", help="also time llama.cpp's prefill")
    parser.add_argument("--read-mib", type=int, default=1024, help="to measure the bandwidth")
    parser.add_argument("--scratch", type=Path, default=Path("/var/tmp"))
    parser.add_argument("--output", type=Path, default=RESULTS / "qwen3_5.json")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tandem-", dir=options.scratch) as scratch:
        folder = Path(scratch)
        write_weights(read_config(SHAPES / "qwen3.5-0.8b") | {"mtp_num_hidden_layers": 0}, folder)
        if options.peers:
            peer("to_gguf", folder, folder / "model.gguf")
        run(["sync", *folder.iterdir()], timeout=TIMEOUT_S).output()
        one, two = (speed(folder, cores, options) for cores in (1, 2))
    rows = [[label, f"{one[label]:.1f}", f"{two[label]:.1f}"] for label in one]
    print_table([["Qwen3.5-0.8B", "One core", "Two cores"], *rows])

    ranks = memory()
    rows = [[f"{rank[key] / 1e9:.2f}" for key in rank] for rank in ranks]
    print_table([["27B in 4 bits, planned GB for a rank", "Peak RSS, GB"], *rows])
    save(options.output, {"speed": [one, two], "memory": ranks})


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError) as error:
        sys.exit(f"qwen3_5: {error}")
