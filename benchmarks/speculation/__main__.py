"""What drafts and --wire-dtype int8 gain, on one host and on two. A host is a network namespace
with one core, so this needs root. It fails if a draft changes an answer.
"""

import argparse
import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.compare_hosts import peers
from benchmarks.compare_hosts.measure import Meter
from benchmarks.compare_hosts.setups import ONE_HOST, Setup, across, linked_hosts, on_cores
from benchmarks.four_bits.quality import divergences_from, dump_logits
from benchmarks.report import RESULTS, Load, print_table, save
from benchmarks.speculation.answers import QUOTING, Answers, Speeds
from tests.support.hosts import HostsUnavailable

Case = tuple[str, Callable[[], Speeds]]
PREFILL = Load(1, 256, 1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run speculation", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or a hub id")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="likewise")
    add("--tokens", type=int, default=96, help="the longest answer")
    add("--only", default="", metavar="TEXT", help="run the cases whose names hold this")
    add("--scratch", type=Path, default=Path("/var/tmp"), help="where GGUF files are written")
    add("--output", type=Path, default=RESULTS / "speculation.json")
    return parser.parse_args()


def folder_of(model: str) -> Path:
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
    return Path(model).resolve()


def bench(meter: Meter, setup: Setup, load: Load, key: str, *options: str) -> Speeds:
    """Without and with `options`, then in the opposite order, so that a drift favours neither."""
    changed = dataclasses.replace(meter, options=options)
    speeds = [one.bench(setup, load)[key] for one in (meter, changed, changed, meter)]
    return Speeds((speeds[0] + speeds[3]) / 2, (speeds[1] + speeds[2]) / 2)


def llama_cpp(setup: Setup, model: Path, scratch: Path, kind: str) -> Speeds:
    figures = peers.llama_cpp(setup, model, scratch, {"decode": Load(1, 40, 32)}, kind)
    return Speeds(figures["decode_tok_s"], 0)


def int8_prefill(model: Path, setup: Setup, scratch: Path) -> Speeds:
    speeds = bench(Meter(model, False), setup, PREFILL, "prefill_tok_s", "--wire-dtype", "int8")
    plain, narrow = (dump_logits(model, "", 2, wire) for wire in ("auto", "int8"))
    divergence = divergences_from(plain, {"int8": narrow}, model, scratch)["int8"]
    return dataclasses.replace(speeds, note=f"mean KL {divergence:.5f}")


def cases(model: Path, draft: Path, tokens: int, scratch: Path) -> Iterator[Case]:
    greedy = Answers(model, draft, tokens)
    sampled = dataclasses.replace(greedy, options=("--temperature", 0.7))
    small = dataclasses.replace(greedy, options=(*greedy.options, "--quantization", "int4"))
    quoting = Answers(model, "ngram", tokens, QUOTING)
    with linked_hosts("1ms") as hosts:
        one, two = on_cores(ONE_HOST, hosts.cpus[0]), across(hosts, "1ms", "-tp 2")
        for setup in (one, two):
            yield f"chat, {setup.name}", partial(greedy.speeds, setup)
        yield f"chat at temperature 0.7, {two.name}", partial(sampled.speeds, two)
        for setup in (one, two):
            yield f"chat in int4, {setup.name}", partial(small.speeds, setup)
        yield f"quoting with n-grams, {two.name}", partial(quoting.speeds, two)
    with linked_hosts("5ms") as hosts:
        two = across(hosts, "5ms", "-tp 2")
        yield f"chat, {two.name}", partial(greedy.speeds, two)
    for name, dummy, load in (
        ("random text", False, Load(1, 64, 96)),
        ("random text, 16 streams", False, Load(16, 16, 32)),
        ("random weights, so no draft is right", True, Load(1, 64, 96)),
    ):
        measure = partial(bench, Meter(model, dummy), one, load, "output_tok_s")
        yield f"{name}, {one.name}", partial(measure, "--speculate", str(draft))
    with linked_hosts("100mbit") as hosts:
        two = across(hosts, "100mbit", "-tp 2")
        for name, folder in (("the draft model's", draft), ("the target's", model)):
            yield (
                f"int8 wire, {name} prefill, {two.name}",
                partial(int8_prefill, folder, two, scratch),
            )
    for kind in ("BF16", "Q4_0"):
        yield f"llama.cpp {kind}, {one.name}", partial(llama_cpp, one, model, scratch, kind)


def main() -> None:
    options = parse_arguments()
    model, draft = folder_of(options.model), folder_of(options.draft)
    results = {}
    with tempfile.TemporaryDirectory(prefix="tandem-", dir=options.scratch) as scratch:
        for name, measure in cases(model, draft, options.tokens, Path(scratch).resolve()):
            if options.only in name:
                results[name] = measure()
                print(f"{name}: {results[name]}", file=sys.stderr)
    table = [["Tokens a second", "Without", "With", "Gain", ""]]
    for name, speeds in results.items():
        changed = [f"{speeds.changed:.2f}", f"{speeds.changed / speeds.plain:.2f}"]
        table.append(
            [name, f"{speeds.plain:.2f}", *(changed if speeds.changed else ["", ""]), speeds.note]
        )
    print_table(table)
    figures = {name: dataclasses.asdict(speeds) for name, speeds in results.items()}
    save(options.output, {"model": options.model, "draft": options.draft, "cases": figures})


if __name__ == "__main__":
    try:
        main()
    except (HostsUnavailable, OSError, RuntimeError) as error:
        sys.exit(f"speculation: {error}")
