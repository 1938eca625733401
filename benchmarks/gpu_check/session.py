"""What every item of the check works with: the programs, the clock and the log."""

import contextlib
import json
import re
import select
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TextIO

from tests.support.command import BUILD, Environment, Result, Words, run, started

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

    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def run(self, words: Words, env: Environment | None = None) -> Result:
        """Ends the command at the deadline, and then returns what it had printed."""
        try:
            result = run(words, env=env, timeout=self.time_left())
        except subprocess.TimeoutExpired as late:
            printed = (
                (text or b"").decode(errors="replace") for text in (late.output, late.stderr)
            )
            result = Result(" ".join(map(str, words)), TIMED_OUT, *printed)
        print(f"$ {result}\n", file=self.log, flush=True)
        return result

    @contextlib.contextmanager
    def serving(self, words: Words) -> Iterator[tuple[str, list[Result]]]:
        """Gives the server's address, or "", and a list that gets its result in the end."""
        ended: list[Result] = []
        with started(words) as process:
            assert process.stdout
            try:
                ready = select.select([process.stdout], [], [], self.time_left())[0]
                url = process.stdout.readline().decode().strip() if ready else ""
                yield url, ended
            finally:
                process.terminate()
                log = b""
                with contextlib.suppress(subprocess.TimeoutExpired):
                    log = process.communicate(timeout=10)[1]
                status = TIMED_OUT if self.time_left() == 0 else process.returncode
                command = " ".join(map(str, words))
                ended.append(Result(command, status, "", log.decode(errors="replace")))
                print(f"$ {ended[0]}\n", file=self.log, flush=True)

    def tandem(self, *words: object, device: str = "cuda", env: Environment | None = None) -> Json:
        env = {"TANDEM_CUDA_KERNELS": "fast", **(env or {})}
        result = self.run([self.program("tandem"), *words, "--device", device, "--json"], env)
        require_success(result)
        require_fast_path(result)
        return dict(json.loads(result.stdout))


def json_lines(result: Result) -> list[Json]:
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def require_fast_path(result: Result) -> None:
    """The engine would carry on, with right answers that say nothing about its usual path."""
    if fallback := re.search(r"warning: (.*\b(plain|no CUDA graph)\b.*)", result.stderr):
        raise Failed(fallback[1])


def require_success(result: Result) -> None:
    if result.status == 0:
        return
    if result.status == TIMED_OUT:
        raise Failed("ran out of time")
    if error := re.search(r"\berror: (.*)", result.stderr):
        raise Failed(error[1])
    ending = f"signal {-result.status}" if result.status < 0 else f"status {result.status}"
    raise Failed(": ".join([f"ended with {ending}", *result.stderr.strip().splitlines()[-1:]]))
