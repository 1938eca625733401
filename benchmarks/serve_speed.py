"""Measures decode speed over HTTP with 1 stream and with 16, in turn with `tandem bench` on the
same load. Exits with 1 unless 16 streams give 3 times one stream's rate and HTTP costs under 3%.
"""

import argparse
import contextlib
import random
import selectors
import statistics
import sys
import time
from pathlib import Path

from benchmarks.report import RESULTS, SHAPES, save
from tests.server.serving import TEXT, Server, serving
from tests.support.command import TIMEOUT_S, tandem

MANY = 16
LEAST_GAIN = 3
MOST_COST = 0.03


def decode_rate(server: Server, streams: int, input_len: int, output_len: int) -> float:
    """As `tandem bench` counts it: from when every stream has its first token."""
    body = {"max_tokens": output_len, "ignore_eos": True, "stream": True}
    body |= {"temperature": 0, "repetition_penalty": 1}
    arrivals: list[list[float]] = [[] for _ in range(streams)]
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for times in arrivals:
            prompt = random.choices(range(1000), k=input_len)
            connection = stack.enter_context(server.begin(TEXT, body | {"prompt": prompt}))
            selector.register(connection, selectors.EVENT_READ, (connection, times, bytearray()))
        while selector.get_map():
            ready = selector.select(TIMEOUT_S)
            now = time.perf_counter()
            if not ready:
                raise TimeoutError("the server fell silent")
            for key, _ in ready:
                connection, times, received = key.data
                received += (data := connection.recv(1 << 16))
                if not data or not received.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"a stream failed: {received.decode()}")
                times += [now] * (received.count(b'"choices"') - len(times))
                if len(times) == output_len:
                    selector.unregister(connection)
    all_started = max(times[0] for times in arrivals)
    decoded = sum(moment > all_started for times in arrivals for moment in times)
    return decoded / (max(times[-1] for times in arrivals) - all_started)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run serve_speed", description=__doc__)
    add = parser.add_argument
    add("--shape", type=Path, default=SHAPES / "qwen2.5-0.5b", help="a folder with a config.json")
    add("--ranks", type=int, default=1)
    add("--input-len", type=int, default=16)
    add("--output-len", type=int, default=48)
    add("--repeat", type=int, default=5)
    add("--output", type=Path, default=RESULTS / "serve_speed.json")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    dummy = ["--load-format", "dummy"]
    load = ["--input-len", options.input_len, "--output-len", options.output_len, "--repeat", 1]
    http: dict[int, list[float]] = {1: [], MANY: []}
    bench: dict[int, list[float]] = {1: [], MANY: []}
    with serving(*dummy, model=options.shape, ranks=options.ranks) as server:
        decode_rate(server, MANY, 8, 4)
        for _ in range(options.repeat):
            for streams in http:
                words = [options.shape, *dummy, *load, "--batch-size", streams, "--json"]
                direct = tandem("bench", *words, ranks=options.ranks).json()["decode_tok_s"]
                served = decode_rate(server, streams, options.input_len, options.output_len)
                bench[streams].append(direct)
                http[streams].append(served)
                print(f"{streams:2} streams: {served:.2f}, bench {direct:.2f}", file=sys.stderr)

    gain = statistics.median(http[MANY]) / statistics.median(http[1])
    checks = {f"{MANY} streams give {gain:.2f} times the rate of one": gain >= LEAST_GAIN}
    for streams in http:
        served, direct = statistics.median(http[streams]), statistics.median(bench[streams])
        # Of neighbouring runs, as a shared machine's speed drifts.
        pairs = zip(http[streams], bench[streams], strict=True)
        cost = 1 - statistics.median(one / other for one, other in pairs)
        claim = f"HTTP costs {cost:.1%} at {streams}: {served:.1f} against {direct:.1f} tok/s"
        checks[claim] = cost < MOST_COST
    for claim, holds in checks.items():
        print(f"{'ok  ' if holds else 'MISS'} {claim}")
    settings = {name: getattr(options, name) for name in ("ranks", "input_len", "output_len")}
    rates = {"http_tok_s": http, "bench_tok_s": bench, "checks": checks}
    save(options.output, {"shape": options.shape.name} | settings | rates)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
