"""Measures --quantization int4 on a trained model: against the memory's bandwidth, against
llama.cpp's Q4_0 and Q4_K_M, and on two test hosts, which need root.
"""

import argparse
import dataclasses
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.compare_hosts import peers
from benchmarks.compare_hosts.loads import LOADS, OF_PEERS, Figures
from benchmarks.compare_hosts.measure import Meter
from benchmarks.compare_hosts.setups import (
    APART,
    ONE_HOST,
    TWO_THREADS,
    Setup,
    across,
    linked_hosts,
    on_cores,
)
from benchmarks.compare_hosts.table import DETAILS, SPEEDS, Rounds, print_rounds, ratios
from benchmarks.four_bits.quality import mean_divergences
from benchmarks.peak_memory import MIB, limit_bytes
from benchmarks.report import RESULTS, print_table, save
from tests.support.hosts import Hosts, HostsUnavailable

THEIRS = ("Q4_0", "Q4_K_M")
TWO_HOSTS = "2 hosts, 1gbit"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run four_bits", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or a hub id")
    add("--rounds", type=int, default=3)
    add("--scratch", type=Path, default=Path("/var/tmp"), help="where GGUF files are written")
    add("--output", type=Path, default=RESULTS / "four_bits.json")
    return parser.parse_args()


def time_all(meter: Meter, hosts: Hosts, scratch: Path, count: int) -> Rounds:
    alone = [on_cores(ONE_HOST, hosts.cpus[0]), on_cores(TWO_THREADS, *hosts.cpus)]
    decoding = dataclasses.replace(meter, loads={"decode": LOADS["decode"]})
    wide = dataclasses.replace(meter, loads={"prefill": LOADS["prefill"]}, options=())

    def theirs(setup: Setup, by: Meter, kind: str) -> Callable[[], Figures]:
        return functools.partial(peers.llama_cpp, setup, meter.model, scratch, by.loads, kind)

    contestants: dict[str, Callable[[], Figures]] = {
        ONE_HOST: functools.partial(decoding.figures, alone[0]),
        TWO_HOSTS: functools.partial(decoding.figures, across(hosts, "1gbit", "-tp 2")),
        APART: functools.partial(decoding.apart, hosts.cpus),
        TWO_THREADS: functools.partial(meter.figures, alone[1]),
        **{f"llama.cpp {kind}": theirs(alone[1], meter, kind) for kind in THEIRS},
        "bfloat16": functools.partial(wide.figures, alone[1]),
        "llama.cpp BF16": theirs(alone[1], wide, "BF16"),
    }
    rounds: Rounds = {name: [] for name in contestants}
    for index in range(count):
        for name, measure in contestants.items():
            print(f"round {index + 1} of {count}: {name}", file=sys.stderr)
            rounds[name].append(measure())
    return rounds


def print_speeds(rounds: Rounds) -> None:
    print_rounds("Tokens a second", rounds, SPEEDS)
    runs = zip(*(rounds[f"llama.cpp {kind}"] for kind in THEIRS), strict=True)
    best = rounds | {"best": [{key: max(a[key], b[key]) for key in a} for a, b in runs]}
    leads = {
        "int4 against llama.cpp's faster, 2 threads": ratios(best, TWO_THREADS, "best"),
        "bfloat16 against llama.cpp's, 2 threads": ratios(rounds, "bfloat16", "llama.cpp BF16"),
        "2 hosts against 1": ratios(rounds, TWO_HOSTS, ONE_HOST),
        "2 hosts against 2 programs apart": ratios(rounds, TWO_HOSTS, APART),
    }
    print_rounds("Ratios", leads, SPEEDS)
    own = {name: rounds[name] for name in (ONE_HOST, TWO_HOSTS, TWO_THREADS)}
    print_rounds("", own, DETAILS, across=True)


def main() -> None:
    options = parse_arguments()
    model = Path(options.model)
    if not model.is_dir():
        model = Path(
            snapshot_download(options.model, allow_patterns=["*.json", "model*.safetensors"])
        )
    loads = {name: LOADS[name] for name in OF_PEERS}
    meter = Meter(model.resolve(), False, loads, options=("--quantization", "int4"))
    with (
        tempfile.TemporaryDirectory(prefix="tandem-", dir=options.scratch) as folder,
        linked_hosts("1gbit") as hosts,
    ):
        scratch = Path(folder).resolve()
        ggufs = {kind: peers.gguf_of(meter.model, scratch, kind) for kind in THEIRS}
        divergences = mean_divergences(meter.model, ggufs, scratch)
        sizes = {kind: file.stat().st_size for kind, file in ggufs.items()}
        (rank,) = meter.bench(on_cores("", *hosts.cpus), LOADS["prefill"])["ranks"]
        sizes["int4"] = rank["weight_bytes"]
        rounds = time_all(meter, hosts, scratch, options.rounds)

    print(f"{options.model}\nMedian and range of {options.rounds} rounds")
    print_speeds(rounds)
    rows = [[name, f"{kl:.4f}", f"{sizes[name] / MIB:.0f}"] for name, kl in divergences.items()]
    print()
    print_table([["Weights", "Mean KL from bfloat16", "MiB"], *rows])
    peak, limit = rank["peak_rss_bytes"], limit_bytes(rank)
    print(f"\nPeak memory over 512 tokens: {peak / MIB:.0f} MiB, of {limit / MIB:.0f} allowed")
    figures = {"rounds": rounds, "mean_kl": divergences, "bytes": sizes, "peak_rss_bytes": peak}
    save(options.output, {"model": options.model, **figures})


if __name__ == "__main__":
    try:
        main()
    except (HostsUnavailable, OSError, RuntimeError) as error:
        sys.exit(f"four_bits: {error}")
