"""One round of Tandem's figures in one setup."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.compare_hosts.loads import Figures, Loads, headline
from benchmarks.compare_hosts.setups import Setup, on_cores
from benchmarks.report import Load
from tests.support.command import BUILD, run, started
from tests.support.streaming import arrivals

TIMEOUT_S = 3600
DECODE_KEYS = ("itl_p50_s", "itl_p99_s", "step_compute_s", "step_network_s", "step_waiting_s")


def together(speeds: list[float]) -> float:
    """Of programs that were given equal work, which is done when the slowest ends."""
    return len(speeds) * min(speeds)


@dataclass(frozen=True)
class Meter:
    model: Path
    dummy: bool
    loads: Loads = field(default_factory=dict)
    read_mib: int = 1024
    options: tuple[str, ...] = ()  # of the engine

    def figures(self, setup: Setup) -> Figures:
        figures = {"read_bytes_s": self._bandwidth(setup)}
        for name, load in self.loads.items():
            report = self.bench(setup, load)
            figures |= headline(name, report)
            ranks = report["ranks"]
            step_bytes = sum(rank["decode_bytes"] for rank in ranks)
            if name == "long":
                step_bytes += sum(rank["kv_bytes"] for rank in ranks)
            if name in ("decode", "long"):
                bound_s = step_bytes / figures["read_bytes_s"]
                figures[f"{name}_bound_s"] = bound_s
                figures[f"{name}_share"] = bound_s * report["decode_tok_s"]
            if name == "decode":
                figures |= {key: report[key] for key in DECODE_KEYS}
                figures["peak_rss_bytes"] = max(rank["peak_rss_bytes"] for rank in ranks)
        if not self.dummy:
            figures["start_s"] = self.start_s(setup)
        return figures

    def apart(self, cpus: tuple[int, ...]) -> Figures:
        """A program on each core, none waiting for another: all that the machine can give."""
        figures: Figures = {}
        for name, load in self.loads.items():
            if name != "long":
                key = f"{name}_tok_s"
                speeds = [headline(name, report)[key] for report in self.bench_apart(cpus, load)]
                figures[key] = together(speeds)
        return figures

    def bench_apart(self, cpus: tuple[int, ...], load: Load) -> list[Any]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda cpu: self.bench(on_cores("", cpu), load), cpus))

    def start_s(self, setup: Setup) -> float:
        """From starting the command to the first byte of its answer to a one-token prompt."""
        words = setup.tandem(
            "generate", self.model, "--raw", "-p", "a", "--max-tokens", 1, *self.options
        )
        began = time.perf_counter()
        with started(words, setup.env) as process:
            times = [time.perf_counter() - began for _ in arrivals(process)]
        return times[0]

    def json(self, setup: Setup, command: str, *words: object) -> Any:
        words += ("--json", *self.options, *(["--load-format", "dummy"] if self.dummy else []))
        line = setup.tandem(command, self.model, *words)
        return run(line, env=setup.env, timeout=TIMEOUT_S).json()

    def bench(self, setup: Setup, load: Load) -> Any:
        report = self.json(setup, "bench", *load.words(), "--repeat", 1)
        threads = sum(rank["threads"] for rank in report["ranks"])
        if setup.cpus and threads > len(setup.cpus):
            raise RuntimeError(f"{setup.name} ran {threads} threads on {len(setup.cpus)} cores")
        return report

    def _bandwidth(self, setup: Setup) -> float:
        if not setup.cpus:
            ranks = self.json(setup, "plan")["cluster"]["ranks"]
            return float(sum(rank["read_bytes_s"] for rank in ranks))
        words = [BUILD / "bin" / "read_bandwidth", self.read_mib, *setup.cpus]
        return float(run(words, timeout=TIMEOUT_S).json()["bytes_s"])
