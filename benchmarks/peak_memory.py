"""Loads a random on-disk checkpoint on CPU ranks, and compares each one's peak RSS with its limit:
1.1 times its shard, plus 256 MiB, plus the KV cache in use. Exits with 1 if a rank is over.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.report import RESULTS, SHAPES, print_table, save
from benchmarks.synthetic import write_checkpoint
from tests.support.command import id_list, tandem

MIB = 1 << 20


def limit_bytes(rank: dict[str, Any]) -> int:
    return int(1.1 * rank["weight_bytes"] + 256 * MIB + rank["kv_bytes"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run peak_memory", description=__doc__)
    add = parser.add_argument
    add("--shape", type=Path, default=SHAPES / "qwen2.5-7b", help="a folder with a config.json")
    add("--ranks", type=int, default=2)
    add("--input-len", type=int, default=32)
    add("--output-len", type=int, default=4)
    # Not /tmp, which is often held in memory.
    add("--scratch", type=Path, default=Path("/var/tmp"), help="where the checkpoint is written")
    add("--output", type=Path, default=RESULTS / "peak_memory.json")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="tandem-", dir=options.scratch) as folder:
        print(f"writing a checkpoint to {folder}", file=sys.stderr)
        total = write_checkpoint(options.shape, Path(folder))
        request = ["--prompt-ids", id_list(range(options.input_len)), "--ignore-eos"]
        request += ["--max-tokens", str(options.output_len), "--json"]
        answer = tandem("generate", folder, *request, ranks=options.ranks, timeout=3600).json()

    ranks = [rank | {"limit_bytes": limit_bytes(rank)} for rank in answer["ranks"]]
    columns = ("weight_bytes", "kv_bytes", "peak_rss_bytes", "limit_bytes")
    rows = [[str(r["rank"]), *(f"{r[key] / MIB:.0f}" for key in columns)] for r in ranks]
    load_s = answer["timings"]["load_s"]
    print(
        f"{options.shape.name}: {total / MIB:.0f} MiB of bf16 weights, loaded in {load_s:.1f} s\n"
    )
    print_table([["Rank", "Shard, MiB", "KV, MiB", "Peak RSS, MiB", "Limit, MiB"], *rows])
    figures = {"shape": options.shape.name, "checkpoint_bytes": total, "load_s": load_s}
    save(options.output, figures | {"ranks": ranks})
    return int(any(rank["peak_rss_bytes"] > rank["limit_bytes"] for rank in ranks))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RuntimeError) as error:
        sys.exit(f"peak_memory: {error}")
