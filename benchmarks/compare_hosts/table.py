"""Medians and ranges over the rounds, and the tables of them."""

import statistics
from typing import NamedTuple

from benchmarks.compare_hosts.loads import Figures
from benchmarks.report import print_table

Rounds = dict[str, list[Figures]]  # by the name of a setup


class Row(NamedTuple):
    label: str
    key: str
    factor: float = 1  # from the key's unit to the label's


SPEEDS = [
    Row("Decode", "decode_tok_s"),
    Row("Prefill", "prefill_tok_s"),
    Row("8 streams", "8_tok_s"),
    Row("16 streams", "16_tok_s"),
    Row("32 streams", "32_tok_s"),
    Row("Decode after 8,192", "long_tok_s"),
]
DETAILS = [
    Row("Between tokens, p50, ms", "itl_p50_s", 1e3),
    Row("Between tokens, p99, ms", "itl_p99_s", 1e3),
    Row("A token's compute, ms", "step_compute_s", 1e3),
    Row("A token's network, ms", "step_network_s", 1e3),
    Row("A token's waiting, ms", "step_waiting_s", 1e3),
    Row("A token's bound, ms", "decode_bound_s", 1e3),
    Row("Read rate, GB/s", "read_bytes_s", 1e-9),
    Row("Decode's share of it, %", "decode_share", 100),
    Row("The same after 8,192, %", "long_share", 100),
    Row("First token after 512, s", "ttft_s"),
    Row("Start to first token, s", "start_s"),
    Row("Peak memory of a rank, MiB", "peak_rss_bytes", 2**-20),
]


def series(rounds: list[Figures], key: str, factor: float = 1) -> list[float]:
    return [figures[key] * factor for figures in rounds if key in figures]


def spread(values: list[float]) -> str:
    if not values:
        return ""
    median = statistics.median(values)
    decimals = 0 if median >= 100 else 1 if median >= 10 else 2
    return f"{median:.{decimals}f} ({min(values):.{decimals}f}-{max(values):.{decimals}f})"


def ratios(rounds: Rounds, over: str, under: str) -> list[Figures]:
    """Within each round, so that a busy spell touches both sides."""
    pairs = zip(rounds[over], rounds[under], strict=True)
    return [{key: a[key] / b[key] for key in a if b.get(key)} for a, b in pairs]


def print_rounds(title: str, rounds: Rounds, rows: list[Row], *, across: bool = False) -> None:
    """A line for each setup, or with `across` a column. What is empty is left out."""

    def known(runs: list[Figures], row: Row) -> bool:
        return bool(series(runs, row.key))

    rows = [row for row in rows if any(known(runs, row) for runs in rounds.values())]
    lines = [[title, *(row.label for row in rows)]]
    for name, runs in rounds.items():
        if any(known(runs, row) for row in rows):
            lines.append([name, *(spread(series(runs, row.key, row.factor)) for row in rows)])
    if len(lines) > 1:
        print()
        print_table(list(zip(*lines, strict=True)) if across else lines)
