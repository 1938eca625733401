"""Times a peer as `tandem bench` times Tandem."""

import time
from collections.abc import Callable

from benchmarks.report import Load

WARM_UP = Load(1, 8, 2)
# Given a load, returns a function that makes each request's next token.
Engine = Callable[[Load], Callable[[], None]]


def loads_from(words: list[str]) -> list[Load]:
    """Each word is BATCH,INPUT,OUTPUT."""
    return [Load(*map(int, word.split(","))) for word in words]


def measure(engine: Engine, load: Load) -> dict[str, float]:
    step = engine(load)
    times = [time.perf_counter()]
    for _ in range(load.output_len):
        step()
        times.append(time.perf_counter())
    decoded = load.batch_size * (load.output_len - 1)
    return {
        "ttft_s": times[1] - times[0],
        "prefill_tok_s": load.batch_size * load.input_len / (times[1] - times[0]),
        "decode_tok_s": decoded / (times[-1] - times[1]) if decoded else 0,
    }
