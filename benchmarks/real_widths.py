"""Runs DeepSeek's real widths, with few enough layers to fit one machine, on one CPU rank and on
two, each with one thread. The weights are random, and are loaded from files in the published
layout. V3 takes 16 GB of disk and of memory.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.report import RESULTS, SHAPES, print_table, read_config, save
from benchmarks.synthetic import write_weights
from tests.support.command import BUILD, run, tandem
from tests.support.shapes import Config, stored_tensors

READ_BANDWIDTH = BUILD / "bin" / "read_bandwidth"
TIMEOUT_S = 3600
V3_FILES = 163
CUTS: dict[str, Config] = {
    "deepseek-v2-lite": {"num_hidden_layers": 4},
    "deepseek-v3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 0,
    },
}

# Each row of the table: its label, its key, and the factor from the key's unit to the label's.
ROWS = [
    ("On disk, GB", "disk_bytes", 1e-9),
    ("Weights in memory, all ranks, GB", "weight_bytes", 1e-9),
    ("Peak RSS, all ranks, GB", "peak_rss_bytes", 1e-9),
    ("Load, s", "load_s", 1),
    ("Decode, tokens/s", "decode_tok_s", 1),
    ("Active weights read in decode, GB/s", "decode_bytes_s", 1e-9),
    ("Read bandwidth of as many cores, GB/s", "read_bytes_s", 1e-9),
    ("Decode's share of it, %", "bandwidth_share", 100),
    ("Prefill, tokens/s", "prefill_tok_s", 1),
    ("The most if each token read its own experts", "rereading_tok_s", 1),
]

Figures = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run real_widths", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=list(CUTS), default=list(CUTS))
    add("--input-len", type=int, default=256)
    add("--output-len", type=int, default=24)
    add("--repeat", type=int, default=3)
    add("--read-mib", type=int, default=1024, help="what each core reads to measure bandwidth")
    add("--scratch", type=Path, default=Path("/var/tmp"), help="where the checkpoints are written")
    add("--output", type=Path, default=RESULTS / "real_widths.json")
    return parser.parse_args()


def active_bytes(config: Config) -> tuple[int, int]:
    """What one token needs of the files: its routed experts, and all else but the embedding."""
    routed = rest = 0
    for name, tensor in stored_tensors(config).items():
        if expert := re.search(r"\.experts\.(\d+)\.", name):
            routed += tensor.size if int(expert[1]) < config["num_experts_per_tok"] else 0
        elif "embed_tokens" not in name:
            rest += tensor.size
    return routed, rest


def read_bandwidth(cores: int, options: argparse.Namespace) -> float:
    cpus = sorted(os.sched_getaffinity(0))[:cores]
    if len(cpus) < cores:
        raise RuntimeError(f"{cores} ranks need {cores} cores")
    words = [READ_BANDWIDTH, options.read_mib, *cpus]
    return float(run(words, timeout=TIMEOUT_S).json()["bytes_s"])


def measure(folder: Path, config: Config, ranks: int, options: argparse.Namespace) -> Figures:
    words = ["--input-len", options.input_len, "--output-len", options.output_len]
    words += ["--max-num-batched-tokens", options.input_len, "--repeat", options.repeat]
    before = read_bandwidth(ranks, options)
    bench = tandem(
        "bench", folder, *words, "--threads", 1, "--json", ranks=ranks, timeout=TIMEOUT_S
    )
    figures = bench.json()
    bandwidth = (before + read_bandwidth(ranks, options)) / 2

    routed, rest = active_bytes(config)
    decode_bytes_s = figures["decode_tok_s"] * (routed + rest)
    return {
        **{key: figures[key] for key in ("load_s", "decode_tok_s", "prefill_tok_s", "runs")},
        **{
            key: sum(r[key] for r in figures["ranks"]) for key in ("weight_bytes", "peak_rss_bytes")
        },
        "decode_bytes_s": decode_bytes_s,
        "read_bytes_s": bandwidth,
        "bandwidth_share": decode_bytes_s / bandwidth,
        "rereading_tok_s": bandwidth / routed,
    }


def measure_model(name: str, options: argparse.Namespace) -> dict[str, Figures]:
    config = read_config(SHAPES / name) | CUTS[name]
    with tempfile.TemporaryDirectory(prefix="tandem-", dir=options.scratch) as scratch:
        folder = Path(scratch)
        print(f"writing {name} to {folder}", file=sys.stderr)
        size = {"disk_bytes": write_weights(config, folder)}
        # The writing would otherwise run beside the timings, and its pages could not be evicted.
        run(["sync", *folder.iterdir()], timeout=TIMEOUT_S).output()
        return {f"{name}, {n}": size | measure(folder, config, n, options) for n in (1, 2)}


def index_seconds(options: argparse.Namespace) -> list[float]:
    """Whole runs that index all of V3, check each name and shape, and stop for want of memory."""
    times = []
    with tempfile.TemporaryDirectory(prefix="tandem-", dir=options.scratch) as folder:
        write_weights(
            read_config(SHAPES / "deepseek-v3"), Path(folder), files=V3_FILES, hollow=True
        )
        for _ in range(options.repeat):
            start = time.perf_counter()
            result = tandem("generate", folder, "--prompt-ids", 1, "--memory-limit", "1G")
            times.append(time.perf_counter() - start)
            if "of weights" not in result.stderr:
                raise RuntimeError(f"the run should have ended at its memory limit:\n{result}")
    return times


def main() -> None:
    options = parse_arguments()
    index_s = index_seconds(options)
    columns: dict[str, Figures] = {}
    for name in options.models:
        columns |= measure_model(name, options)

    print(
        f"{options.input_len} tokens in and {options.output_len} out, median of {options.repeat}\n"
    )
    rows = [
        [label, *(f"{figures[key] * unit:.2f}" for figures in columns.values())]
        for label, key, unit in ROWS
    ]
    print_table([["Model, ranks", *columns], *rows])
    print(f"\nIndexing V3's {V3_FILES} files takes {statistics.median(index_s):.2f} s.")
    settings = {key: getattr(options, key) for key in ("input_len", "output_len")}
    save(options.output, settings | {"index_s": index_s} | columns)


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError) as error:
        sys.exit(f"real_widths: {error}")
