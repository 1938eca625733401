"""Compares one host with several. Without --hostfile a host is a network namespace with one core,
which needs root. Each round measures everything once, so that a busy spell touches all figures.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.compare_hosts import chart, peers
from benchmarks.compare_hosts.loads import LOADS, OF_PEERS, USUAL, Figures
from benchmarks.compare_hosts.measure import TIMEOUT_S, Meter
from benchmarks.compare_hosts.setups import (
    APART,
    LINK_FORM,
    ONE_HOST,
    TWO_THREADS,
    Setup,
    across,
    linked_hosts,
    on_cores,
    real_setups,
)
from benchmarks.compare_hosts.table import DETAILS, SPEEDS, Rounds, print_rounds, ratios
from benchmarks.report import RESULTS, SHAPES, machine, read_config, save
from benchmarks.synthetic import write_checkpoint, write_tokenizer
from tests.support.command import run
from tests.support.hosts import HostsUnavailable

Contestants = dict[str, Callable[[], Figures]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, default=SHAPES / "qwen2.5-0.5b", help="weights are made if missing")
    add("--dummy", action="store_true", help="use no weight files, and time no start-up")
    add("--hostfile", type=Path, help="real hosts, CPU or GPU: the first against all")
    add("--layout", help="of several hosts (default: -tp 2, or on real ones Tandem's choice)")
    add("--links", nargs="+", default=["1gbit", "100mbit", "1ms"], help="rates or delays each way")
    add("--loads", nargs="+", default=USUAL, choices=LOADS, help="a number is of streams")
    add("--output-len", type=int, default=LOADS["decode"].output_len, help="of the decode load")
    add("--peers", action="store_true", help="also llama.cpp and transformers")
    add("--rounds", type=int, default=5)
    add("--read-mib", type=int, default=1024, help="what each core reads to measure its rate")
    add("--scratch", type=Path, default=Path("/var/tmp"), help="where weights are written")
    add("--output", type=Path, default=RESULTS / "compare_hosts.json", help="and a .png beside it")
    options = parser.parse_args()
    if options.rounds < 1 or options.output_len < 2:
        parser.error("--rounds must be at least 1, and --output-len at least 2")
    if not (options.model / "config.json").is_file():
        parser.error(f"{options.model} has no config.json; give a model's folder")
    if wrong := [link for link in options.links if not LINK_FORM.fullmatch(link)]:
        parser.error(f"{wrong[0]} is not a link; give a rate such as 1gbit or a delay such as 1ms")
    if options.peers and (options.dummy or options.hostfile):
        parser.error("the peers need weight files and test hosts; drop --dummy and --hostfile")
    return options


def make_meter(options: argparse.Namespace, scratch: Path) -> Meter:
    model = options.model.resolve()
    has_weights = any(model.glob("*.safetensors"))
    dummy = options.dummy or (options.hostfile is not None and not has_weights)
    if not dummy and not has_weights:
        write_checkpoint(model, scratch)
        write_tokenizer(scratch, read_config(model)["vocab_size"])
        # The writing would otherwise go on beside the timings.
        run(["sync", *scratch.iterdir()], timeout=TIMEOUT_S).output()
        model = scratch
    loads = LOADS | {"decode": LOADS["decode"]._replace(output_len=options.output_len)}
    return Meter(model, dummy, {name: loads[name] for name in options.loads}, options.read_mib)


def of_tandem(meter: Meter, setups: list[Setup]) -> Contestants:
    if not meter.dummy:
        for setup in setups:
            meter.start_s(setup)  # warms the page cache
    return {setup.name: functools.partial(meter.figures, setup) for setup in setups}


def on_test_hosts(
    options: argparse.Namespace, meter: Meter, scratch: Path, stack: contextlib.ExitStack
) -> Contestants:
    pairs = [
        across(stack.enter_context(linked_hosts(link)), link, options.layout or "-tp 2")
        for link in options.links
    ]
    cpus = pairs[0].cpus
    alone = [on_cores(ONE_HOST, cpus[0]), on_cores(TWO_THREADS, *cpus)]
    contestants = of_tandem(meter, [alone[0], *pairs, alone[1]])
    if not meter.dummy:  # which is for models too large to hold twice
        contestants[APART] = functools.partial(meter.apart, cpus)
    if options.peers:
        loads = {name: load for name, load in meter.loads.items() if name in OF_PEERS}
        for setup in alone:
            measure = functools.partial(peers.llama_cpp, setup, meter.model, scratch, loads)
            contestants[f"llama.cpp: {setup.name}"] = measure
        for setup in (alone[0], pairs[0]):
            measure = functools.partial(peers.transformers, setup, meter.model, loads)
            contestants[f"transformers: {setup.name}"] = measure
    return contestants


def print_tables(rounds: Rounds) -> None:
    scaling = {}
    for name in rounds:
        peer, colon, setup = name.rpartition(": ")
        if setup != ONE_HOST:
            scaling[name] = ratios(rounds, name, peer + colon + ONE_HOST)
    leads = {name: ratios(rounds, name.partition(": ")[2], name) for name in rounds if ": " in name}
    print_rounds("Tokens a second", rounds, SPEEDS)
    print_rounds("Against its own 1 host", scaling, SPEEDS)
    print_rounds("Tandem against", leads, SPEEDS)
    own = {name: runs for name, runs in rounds.items() if ": " not in name}
    print_rounds("", own, DETAILS, across=True)


def main() -> None:
    options = parse_arguments()
    with contextlib.ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="tandem-", dir=options.scratch)
        scratch = Path(stack.enter_context(folder)).resolve()
        meter = make_meter(options, scratch)
        if options.hostfile:
            setups = real_setups(options.hostfile, options.layout or "", scratch)
            contestants = of_tandem(meter, setups)
        else:
            contestants = on_test_hosts(options, meter, scratch, stack)
        rounds: Rounds = {name: [] for name in contestants}
        for index in range(options.rounds):
            for name, measure in contestants.items():
                print(f"round {index + 1} of {options.rounds}: {name}", file=sys.stderr)
                rounds[name].append(measure())

    where = (
        f"the hosts of {options.hostfile.name}"
        if options.hostfile
        else f"one-core test hosts that share one machine ({machine()})"
    )
    title = f"{options.model.name} on {where}\nMedian and range of {options.rounds} rounds"
    print(title)
    print_tables(rounds)
    loads = {name: load._asdict() for name, load in meter.loads.items()}
    save(options.output, {"model": options.model.name, "loads": loads, "rounds": rounds})
    chart.draw(options.output.with_suffix(".png"), title, rounds)


if __name__ == "__main__":
    try:
        main()
    except (HostsUnavailable, OSError, RuntimeError) as error:
        sys.exit(f"compare_hosts: {error}")
