"""What every item of the check works with: the programs, the clock and the log."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TextIO

from tests.support.command import BUILD, Environment, Result, Words, run

TIMED_OUT = 124
Json = dict[str, Any]


class Failed(Exception):
    """An item's verdict, with the reason."""


class Skipped(Exception):
    """An item cannot run on this machine, and need not."""


@dataclass
class Row:
    name: str
    status: Literal["ok", "measured", "partial", "skipped", "FAILED"]
    detail: str
    figures: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Item:
    name: str
    limit_s: float
    rows: Callable[[str], Iterable[Row]]  # given the name


@dataclass
class Session:
    emulated: bool
    scratch: Path
    log: TextIO
    deadline: float = 0  # of the present item, by time.monotonic()
    card: Json = field(default_factory=dict)  # its limits, once they are measured

    def program(self, name: str) -> Path:
        return BUILD / "bin" / (f"{name}-emulated" if self.emulated else name)

    def run(self, words: Words, env: Environment | None = None) -> Result:
        """Ends the command at the deadline, and then returns what it had printed."""
        try:
            result = run(words, env=env, timeout=max(self.deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired as late:
            printed = (
                (text or b"").decode(errors="replace") for text in (late.output, late.stderr)
            )
            result = Result(" ".join(map(str, words)), TIMED_OUT, *printed)
        print(f"$ {result}\n", file=self.log, flush=True)
        return result

    def tandem(self, *words: object, device: str = "cuda", plain: bool = False) -> Json:
        env = {
            "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
            "TANDEM_CUDA_KERNELS": "plain" if plain else "fast",
        }
        result = self.run([self.program("tandem"), *words, "--device", device, "--json"], env)
        require_success(result)
        # The engine would carry on, with right answers that say nothing about the fast path.
        if fallback := re.search(r"warning: (.*\bplain\b.*)", result.stderr):
            raise Failed(fallback[1])
        return json_lines(result)[0]


def json_lines(result: Result) -> list[Json]:
    """Passes over other lines, such as the version that some releases of NCCL print."""
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def require_success(result: Result) -> None:
    if result.status == 0:
        return
    if result.status == TIMED_OUT:
        raise Failed("ran out of time")
    if error := re.search(r"\berror: (.*)", result.stderr):
        raise Failed(error[1])
    ending = f"signal {-result.status}" if result.status < 0 else f"status {result.status}"
    raise Failed(": ".join([f"ended with {ending}", *result.stderr.strip().splitlines()[-1:]]))
