"""Measures what a schema costs 16 streams, and their unconstrained neighbours, and times masks.
Exits with 1 unless each cost is under 3%.

A server for each load decodes over the same seconds, as they are stopped in turn.
"""

import argparse
import contextlib
import itertools
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import RESULTS, SHAPES, print_table, save
from benchmarks.serve_speed import DUMMY, MANY, MOST_COST, TURN_S, Streams
from tests.server.serving import TEXT, Server, serving
from tests.support.command import BUILD, TIMEOUT_S

# Short values, so that random weights keep moving through the structure, and never end.
PERSON = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "tags": {"type": "array", "maxItems": 3, "items": {"type": "string", "maxLength": 24}},
}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {"properties": PERSON, "required": list(PERSON)},
}
CONSTRAINED = {"none": 0, "all 16 streams": MANY, "8 beside the 8 that are timed": MANY // 2}


def rates(servers: dict[str, Server], seconds: float) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        loads = {}
        for name, server in servers.items():
            loads[name] = Streams(
                server, MANY, stack, [{"guided_json": SCHEMA}] * CONSTRAINED[name]
            )
            while len(loads[name].arrivals) < 3:
                loads[name].read(TIMEOUT_S)
            server.process.send_signal(signal.SIGSTOP)
            stack.callback(server.process.send_signal, signal.SIGCONT)
            while loads[name].read(0):
                pass
        began = turn_ends = time.perf_counter()
        for name in itertools.islice(itertools.cycle(servers), round(seconds / TURN_S)):
            servers[name].process.send_signal(signal.SIGCONT)
            turn_ends += TURN_S
            while (left := turn_ends - time.perf_counter()) > 0:
                loads[name].read(left)
            servers[name].process.send_signal(signal.SIGSTOP)
        return {name: load.rate(since=began) * len(servers) for name, load in loads.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks/run constrained", description=__doc__)
    add = parser.add_argument
    add("tokenizer", type=Path, help="a folder with the tokenizer of Qwen2.5 or Qwen3")
    add("--seconds", type=float, default=45, help="of each round")
    add("--rounds", type=int, default=3)
    add("--output", type=Path, default=RESULTS / "constrained.json")
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for file in (
            SHAPES / "qwen2.5-0.5b" / "config.json",
            *options.tokenizer.glob("tokenizer*"),
        ):
            shutil.copy(file, model)
        subprocess.run([BUILD / "bin" / "grammar_masks", model], check=True)
        servers = {
            name: stack.enter_context(serving(*DUMMY, model=model, ranks=1)) for name in CONSTRAINED
        }
        rounds = []
        for _ in range(options.rounds):
            for server in servers.values():
                server.json(TEXT, {"prompt": [1], "max_tokens": 1, "guided_json": SCHEMA})
                server.wait_for_idle()
            rounds.append(rates(servers, options.seconds))

    costs = {name: [1 - one[name] / one["none"] for one in rounds] for name in CONSTRAINED}
    rows = [["With a schema", "Tokens a second", "Cost"]]
    for name, cost in costs.items():
        rate = statistics.median(one[name] for one in rounds)
        rows.append(
            [
                name,
                f"{rate:.1f}",
                f"{statistics.median(cost):.1%} ({min(cost):.1%} to {max(cost):.1%})",
            ]
        )
    print()
    print_table(rows)
    save(options.output, {"tok_s": rounds})
    return 0 if all(statistics.median(cost) < MOST_COST for cost in costs.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
