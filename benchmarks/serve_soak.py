"""Sends a local server 10,000 requests, 256 at a time, and cancels a third of them. Exits with 1
unless every request is answered or cancelled, every page is free, memory has stayed flat, and
the ranks then sleep.
"""

import argparse
import json
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.report import RESULTS, save
from tests.server.serving import CHAT, Server, events, resident_bytes, serving, user

MIB = 1 << 20
ROUNDS = 10
QUESTIONS = ["Who are you?", "Tell me a story.", "Is 17 a prime number?", "你是谁？"]
# Over the second half of the run. Leaking 256 bytes a request would exceed it.
MOST_GROWTH_MIB = 1
# The prefix cache grows until it meets a limit. This one it meets early.
LIMIT = ("--memory-limit", "48M")


def ask(server: Server, number: int) -> str:
    """Returns how the request ended."""
    chance = random.Random(number)
    body: dict[str, Any] = {
        "messages": user(f"{number % 4000} " + chance.choice(QUESTIONS) * chance.randint(1, 4)),
        "stream": chance.random() < 0.8,
        "logprobs": chance.random() < 0.2,
        "temperature": 1,
        "ignore_eos": True,
    }
    if number % 3 == 0:
        with server.begin(CHAT, body):
            time.sleep(chance.choice([0, 0.01, 0.3]) * chance.random())
        return "cancelled"
    length = chance.randint(1, 48)
    body |= {"max_tokens": length, "stream_options": {"include_usage": True}}
    response, data = server.call(CHAT, body)
    if response.status != 200:
        return f"status {response.status}"
    last = events(data)[-1] if body["stream"] else json.loads(data)
    return "answered" if last["usage"]["completion_tokens"] == length else "cut short"


def hold_streams(server: Server, count: int) -> None:
    """Has `count` streams running at one moment, each of which has delivered a token."""
    all_open = threading.Barrier(count)

    def hold(_: int) -> None:
        body = {"messages": user("Hi"), "stream": True, "ignore_eos": True}
        with server.begin(CHAT, body) as connection, connection.makefile("rb") as lines:
            next(line for line in lines if line.startswith(b"data: {"))
            all_open.wait(120)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(hold, range(count)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run serve_soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--idle", type=float, default=30, help="seconds to watch it idle")
    parser.add_argument("--output", type=Path, default=RESULTS / "serve_soak.json")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    endings: Counter[str] = Counter()
    memory: list[list[float]] = []
    with (
        serving(*LIMIT, ranks=options.ranks) as server,
        ThreadPoolExecutor(options.streams) as pool,
    ):
        hold_streams(server, options.streams)
        began = time.monotonic()
        for first in range(ROUNDS):
            numbers = range(first, options.requests, ROUNDS)
            endings.update(pool.map(lambda number: ask(server, number), numbers))
            metrics = server.wait_for_idle()
            memory.append([round(resident_bytes(pid) / MIB, 1) for pid in server.ranks()])
            print(f"{dict(endings)}, resident MiB by rank {memory[-1]}", file=sys.stderr)
        seconds = time.monotonic() - began
        idle = server.cpu_shares(options.idle)
        server.process.terminate()
        server.process.wait(30)

    complaints = [line for line in server.log if "error" in line or "warning" in line.lower()]
    growth = max(end - half for half, end in zip(memory[ROUNDS // 2 - 1], memory[-1], strict=True))
    checks = {
        "every request was answered or cancelled": set(endings) <= {"answered", "cancelled"},
        "the server agrees": metrics["request_success_total:length"] == endings["answered"],
        "every page is free": metrics["kv_cache_usage_perc"] == 0,
        f"memory grew {growth:.1f} MiB in the second half": growth <= MOST_GROWTH_MIB,
        f"idle ranks use {', '.join(f'{one:.2%}' for one in idle)} of a core": max(idle) < 0.01,
        "the log has no complaint": not complaints,
    }
    print("".join(complaints), end="", file=sys.stderr)
    for claim, holds in checks.items():
        print(f"{'ok  ' if holds else 'MISS'} {claim}")
    load = {"ranks": options.ranks, "streams": options.streams, "seconds": round(seconds, 1)}
    save(options.output, load | {"endings": endings, "resident_mib": memory, "checks": checks})
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
