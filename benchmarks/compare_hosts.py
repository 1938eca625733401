"""Compares one host with two, on the CPU. A host is a network namespace with one core, so this
needs root. Each round measures everything once, so that a busy spell touches all figures alike.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.report import RESULTS, SHAPES, print_table, save
from benchmarks.synthetic import write_checkpoint, write_tokenizer
from tests.support.command import BUILD, TANDEM, run, started
from tests.support.hosts import Hosts, HostsUnavailable, two_hosts
from tests.support.streaming import arrivals

READ_BANDWIDTH = BUILD / "bin" / "read_bandwidth"
ONE_TOKEN_PROMPT = "a"
TIMEOUT_S = 3600

# Each row of the table: its label, its key, and the factor from the key's unit to the label's.
ROWS = [
    ("Decode, tokens/s", "decode_tok_s", 1),
    ("Prefill, tokens/s", "prefill_tok_s", 1),
    ("Weights read in decode, GB/s", "decode_bytes_s", 1e-9),
    ("Read bandwidth of the same cores, GB/s", "read_bytes_s", 1e-9),
    ("Decode's share of it, %", "bandwidth_share", 100),
    ("Decode against one host", "speedup", 1),
    ("Start to first token, s", "first_token_s", 1),
]

Figures = dict[str, float]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    add = parser.add_argument
    add("--shape", type=Path, default=SHAPES / "qwen2.5-0.5b", help="a folder with a config.json")
    add("--rate", default="1gbit", help="the link's rate, in tc's units (default: %(default)s)")
    add("--rounds", type=int, default=5)
    add("--input-len", type=int, default=32)
    add("--output-len", type=int, default=48)
    add("--read-mib", type=int, default=1024, help="what each core reads to measure bandwidth")
    add("--tokenizer", type=Path, help="a tokenizer.json; by default a synthetic one of full size")
    add("--scratch", type=Path, default=Path("/var/tmp"), help="where the checkpoint is written")
    add("--output", type=Path, default=RESULTS / "compare_hosts.json")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def write_model(options: argparse.Namespace, folder: Path) -> None:
    write_checkpoint(options.shape, folder)
    if options.tokenizer:
        shutil.copy(options.tokenizer, folder / "tokenizer.json")
    else:
        write_tokenizer(folder, json.loads((folder / "config.json").read_text())["vocab_size"])


def first_token_s(hosts: Hosts, model: Path) -> float:
    """From starting the process to the first byte on its stdout."""
    request = ["--raw", "-p", ONE_TOKEN_PROMPT, "--max-tokens", 1, "--device", "cpu"]
    start = time.perf_counter()
    with started(["taskset", "-c", hosts.cpus[0], TANDEM, "generate", model, *request]) as process:
        times = [time.perf_counter() - start for _ in arrivals(process)]
    return times[0]


def measure(hosts: Hosts, count: int, options: argparse.Namespace) -> Figures:
    read = run([READ_BANDWIDTH, options.read_mib, *hosts.cpus[:count]], timeout=TIMEOUT_S).json()
    words = [TANDEM, "bench", options.shape.resolve(), "--load-format", "dummy", "--device", "cpu"]
    words += ["--input-len", options.input_len, "--output-len", options.output_len]
    words += ["--repeat", 1, "--json", *(["--hosts", "a,b", "-tp", 2] if count == 2 else [])]
    bench = run(hosts.on("a", *words), env=hosts.env, timeout=TIMEOUT_S).json()

    placed = [(rank["host"], rank["cpus"]) for rank in bench["ranks"]]
    if placed != [("a", 1), ("b", 1)][:count]:
        raise RuntimeError(f"each host should have one rank on one core, but they were {placed}")
    decode_bytes_s = bench["decode_tok_s"] * sum(rank["decode_bytes"] for rank in bench["ranks"])
    return {
        "decode_tok_s": bench["decode_tok_s"],
        "prefill_tok_s": bench["prefill_tok_s"],
        "decode_bytes_s": decode_bytes_s,
        "read_bytes_s": read["bytes_s"],
        "read_fastest_pass_bytes_s": read["fastest_pass_bytes_s"],
        "bandwidth_share": decode_bytes_s / read["bytes_s"],
    }


def summarise(rounds: list[Figures]) -> dict[str, Any]:
    series = {key: [figures[key] for figures in rounds] for key in rounds[0]}
    return {key: {"median": statistics.median(runs), "runs": runs} for key, runs in series.items()}


def cell(summary: dict[str, Any], key: str, factor: float) -> str:
    if key not in summary:
        return ""
    median, runs = summary[key]["median"], summary[key]["runs"]
    return f"{median * factor:.2f} ({min(runs) * factor:.2f} to {max(runs) * factor:.2f})"


def main() -> None:
    options = parse_arguments()
    one: list[Figures] = []
    two: list[Figures] = []
    with (
        two_hosts() as hosts,
        tempfile.TemporaryDirectory(prefix="tandem-", dir=options.scratch) as folder,
    ):
        if hosts.cpus[0] == hosts.cpus[1]:
            raise HostsUnavailable("two hosts need two cores")
        hosts.limit_rate(options.rate)
        write_model(options, Path(folder))
        # Finishes the writing, which would otherwise run beside the timings, and warms the cache.
        run(["sync", *Path(folder).iterdir()], timeout=TIMEOUT_S).output()
        first_token_s(hosts, Path(folder))
        for index in range(options.rounds):
            print(f"round {index + 1} of {options.rounds}", file=sys.stderr)
            one.append(measure(hosts, 1, options))
            two.append(measure(hosts, 2, options))
            two[-1]["speedup"] = two[-1]["decode_tok_s"] / one[-1]["decode_tok_s"]
            one[-1]["first_token_s"] = first_token_s(hosts, Path(folder))

    summaries = {"one_host": summarise(one), "two_hosts": summarise(two)}
    print(
        f"{options.shape.name} with random weights, one core a host, {options.input_len} tokens in "
        f"and {options.output_len} out. Median (and range) of {options.rounds} rounds.\n"
    )
    rows = [[label, *(cell(s, key, unit) for s in summaries.values())] for label, key, unit in ROWS]
    print_table([["", "1 host", f"2 hosts, {options.rate}"], *rows])
    settings = {key: getattr(options, key) for key in ("rate", "input_len", "output_len")}
    tokenizer = str(options.tokenizer or "synthetic")
    save(
        options.output, {"shape": options.shape.name, "tokenizer": tokenizer} | settings | summaries
    )


if __name__ == "__main__":
    try:
        main()
    except (HostsUnavailable, OSError, RuntimeError) as error:
        sys.exit(f"compare_hosts: {error}")
