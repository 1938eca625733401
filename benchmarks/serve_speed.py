"""Measures decode speed over HTTP with 1 stream and with 16, and against `tandem bench`. Exits with
1 unless 16 streams give 3 times one stream's rate and HTTP costs under 3%.

A shared machine's speed drifts by far more than 3% from one run to the next. So the server and
`tandem bench` decode over the same seconds, and are stopped in turn to give each half of them.
"""

import argparse
import contextlib
import json
import random
import select
import selectors
import signal
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.report import RESULTS, SHAPES, save
from tests.server.serving import TEXT, Server, serving
from tests.support.command import TANDEM, TIMEOUT_S, started

MANY = 16
LEAST_GAIN = 3
MOST_COST = 0.03
TURN_S = 0.1
INPUT_LEN = 8
# By the number of streams, for runs of similar length.
OUTPUT_LEN = {1: 160, MANY: 48}
DUMMY = ("--load-format", "dummy")


class Streams:
    """Endless greedy streams, and when each token of the last one arrived."""

    def __init__(
        self,
        server: Server,
        count: int,
        stack: contextlib.ExitStack,
        extras: Sequence[dict[str, object]] = (),
    ) -> None:
        """`extras` are further fields for the first streams."""
        self.count = count
        self.arrivals: list[float] = []
        self.selector = stack.enter_context(selectors.DefaultSelector())
        body = {"max_tokens": 4000, "ignore_eos": True, "stream": True}
        body |= {"temperature": 0, "repetition_penalty": 1}
        for extra in [*extras, *[{}] * (count - len(extras))]:
            prompt = random.choices(range(1000), k=INPUT_LEN)
            self.last = stack.enter_context(server.begin(TEXT, body | extra | {"prompt": prompt}))
            self.selector.register(self.last, selectors.EVENT_READ, self.last)

    def read(self, timeout: float) -> bool:
        """Whether anything came."""
        ready = self.selector.select(timeout)
        now = time.perf_counter()
        for key, _ in ready:
            data = key.data.recv(1 << 16)
            if not data or b'"error"' in data or b"[DONE]" in data:
                raise RuntimeError(f"a stream ended: {data.decode()}")
            if key.data is self.last:
                self.arrivals += [now] * data.count(b'"choices"')
        return bool(ready)

    def rate(self, since: float = 0) -> float:
        """Every step gives every stream a token, once the last has started."""
        times = [moment for moment in self.arrivals if moment >= since]
        return self.count * (len(times) - 1) / (times[-1] - times[0])


@contextlib.contextmanager
def streaming(server: Server, count: int) -> Iterator[Streams]:
    with contextlib.ExitStack() as stack:
        yield Streams(server, count, stack)
    server.wait_for_idle()


def rate_alone(server: Server, count: int) -> float:
    with streaming(server, count) as streams:
        while len(streams.arrivals) < OUTPUT_LEN[count] // 4:
            if not streams.read(TIMEOUT_S):
                raise TimeoutError("the server fell silent")
        return streams.rate()


def cost_of_http(server: Server, shape: Path, count: int) -> float:
    load = ["--batch-size", count, "--input-len", INPUT_LEN, "--output-len", OUTPUT_LEN[count]]
    words = [TANDEM, "bench", shape, *DUMMY, *load, "--repeat", 1, "--device", "cpu", "--json"]
    with streaming(server, count) as streams, started(words) as bench:
        assert bench.stdout
        running, resting = bench, server.process
        turn_ends = time.perf_counter()
        try:
            while not select.select([bench.stdout], [], [], 0)[0]:
                running.send_signal(signal.SIGSTOP)
                resting.send_signal(signal.SIGCONT)
                running, resting = resting, running
                turn_ends += TURN_S
                while (left := turn_ends - time.perf_counter()) > 0:
                    streams.read(left)
        finally:
            resting.send_signal(signal.SIGCONT)
        ended = time.perf_counter()
        direct = float(json.load(bench.stdout)["decode_tok_s"])
        return 1 - streams.rate(since=ended - count * (OUTPUT_LEN[count] - 1) / direct) / direct


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run serve_speed", description=__doc__)
    add = parser.add_argument
    add("--shape", type=Path, default=SHAPES / "qwen2.5-0.5b", help="a folder with a config.json")
    add("--repeat", type=int, default=3)
    add("--output", type=Path, default=RESULTS / "serve_speed.json")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    rates: dict[int, list[float]] = {1: [], MANY: []}
    costs: dict[int, list[float]] = {1: [], MANY: []}
    with serving(*DUMMY, model=options.shape, ranks=1) as server:
        for _ in range(options.repeat):
            for count in rates:
                rates[count].append(rate_alone(server, count))
            for count in costs:
                costs[count].append(cost_of_http(server, options.shape, count))
                figures = f"{rates[count][-1]:.1f} tok/s, HTTP costs {costs[count][-1]:.1%}"
                print(f"{count:2} streams: {figures}", file=sys.stderr)

    one, many = (statistics.median(rates[count]) for count in (1, MANY))
    claim = f"{MANY} streams give {many:.1f} tok/s, {many / one:.2f} times one stream's {one:.1f}"
    checks = {claim: many / one >= LEAST_GAIN}
    for count in costs:
        cost = statistics.median(costs[count])
        checks[f"HTTP costs {cost:.1%} with {count} at once"] = cost < MOST_COST
    for claim, holds in checks.items():
        print(f"{'ok  ' if holds else 'MISS'} {claim}")
    measured = {"http_tok_s": rates, "http_cost": costs, "checks": checks}
    save(options.output, {"shape": options.shape.name} | measured)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
